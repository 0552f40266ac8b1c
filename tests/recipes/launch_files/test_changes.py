"""A change is printed as a diff that `patch` applies, after which the file has the flags that were asked for."""

import subprocess
from dataclasses import replace

import pytest

from tests.recipes.launch_files.files import MTP, SAMPLES, read
from tqconf.recipes.launch_files.changes import describe_change
from tqconf.recipes.recipe_files import read_launch

CACHE = "--kv-cache-dtype turboquant_4bit_nc"
SERVICE = "services:\n  a:\n    image: vllm/vllm-openai\n"
POD = "apiVersion: v1\nkind: Pod\nspec:\n  containers:\n  - image: vllm/vllm-openai\n"
FILES = {
    **{name: (SAMPLES / name).read_text() for name in ("mtp-defaults.sh", "compose.yml", "deployment.yaml")},
    "with-config.sh": (SAMPLES / "with-config.sh").read_text(),
    "beside-a-secret": f"export HF_TOKEN=PLANTED-9\nvllm serve m {CACHE} -sc '{MTP}'\n",
    "no-last-newline": f"vllm serve m {CACHE} -sc '{MTP}'",
    "array": f"ARGS=(\n  {CACHE}  # small\n  -sc '{MTP}'\n)\nvllm serve m \"${{ARGS[@]}}\" &\n",
    "docker": f"docker run --gpus all \\\n  vllm/vllm-openai m \\\n  {CACHE} \\\n  -sc '{MTP}'\n",
    "compose-string": SERVICE + f"    command: >\n      m {CACHE}\n      -sc '{MTP}'\n",
    "compose-entry-point": "services:\n  a:\n    image: vllm/vllm-openai\n"
    """    entrypoint: [sh, -c, 'exec vllm serve "$$@"', --]\n"""
    f"    command:\n    - m\n    - -sc\n    - '{MTP}'\n    - --kv-cache-dtype\n    - turboquant_4bit_nc\n",
    "manifest-list": POD + f"    args: [m, --kv-cache-dtype=turboquant_4bit_nc, -sc, '{MTP}']\n",
    "config": "model: m\nkv-cache-dtype: turboquant_4bit_nc\nspeculative-config:\n  method: mtp\nport: 1\n",
    "recipe": f"model: m\nflags:\n  - {CACHE}\n  - -sc '{MTP}'\n",
}


def with_variable(recipe):
    return replace(recipe, environment=(*recipe.environment, ("TQCONF_BACKEND", "1")))


def turned_down(recipe):
    """Add a switch and a field, change a value, and drop a flag."""
    words = "--no-async-scheduling", "-cc.cudagraph_mode=PIECEWISE", "--kv-cache-dtype=turboquant_k8v4"
    return recipe.with_flags(*words).without_flags("--speculative-config")


def patched(folder, diff):
    subprocess.run(["patch", "-p0", "--fuzz=0", "--batch"], input=diff + "\n", text=True, cwd=folder, check=True)
    return read_launch(str(folder / "mine"))


@pytest.mark.parametrize("name", FILES)
def test_diff_gives_the_file_the_new_settings(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "spec.yaml").write_text(f"dtype: half\nspeculative-config: '{MTP}'\n")
    before = read(tmp_path, FILES[name])
    wanted = turned_down(before.recipe)
    new_variables = {} if before.format == "config" else {"TQCONF_BACKEND": "1"}

    after = patched(tmp_path, describe_change(before, with_variable(wanted) if new_variables else wanted))

    assert sorted(after.recipe.flags.items) == sorted(wanted.flags.items)
    assert after.variables == {**before.variables, **new_variables}
    assert (after.recipe.model, after.image) == (before.recipe.model, before.image)


def test_diff_keeps_the_layout(monkeypatch):
    monkeypatch.chdir(SAMPLES)
    launch = read_launch("compose.yml")

    diff = describe_change(launch, launch.recipe.with_flags("--no-async-scheduling")).splitlines()

    assert [line for line in diff if line[0] in "+-"] == [
        "--- compose.yml",
        "+++ compose.yml",
        "+      - --no-async-scheduling",
    ]
    assert describe_change(launch, launch.recipe) == ""


def test_change_to_a_log_is_given_in_words():
    launch = read_launch(str(SAMPLES / "server.log"))

    assert describe_change(launch, with_variable(turned_down(launch.recipe))).splitlines() == [
        "drop --speculative-config",
        "change to --kv-cache-dtype turboquant_k8v4",
        "add -cc.cudagraph_mode=PIECEWISE",
        "add --no-async-scheduling",
        "set the variable TQCONF_BACKEND=1",
    ]


SECRETS = {
    "docker": (SAMPLES / "secrets.sh").read_text(),
    "script": f"K=PLANTED-10\nexport HF_TOKEN=PLANT11\nvllm serve m --api-key $K {CACHE}\n",
    "default": f'vllm serve m --api-key "${{UNSET:-PLANTED-12}}" {CACHE}\n',
    "comment": f"# export HF_TOKEN=PLANTED-13\nvllm serve m {CACHE}\n",
    "compose": SERVICE + "    command:\n    - m\n    - --api-key\n    - PLANTED-14\n"
    "    environment:\n      HF_TOKEN: ${UNSET:-PLANTED-15}\n",
    "short-in-a-list": POD + "    args:\n    - m\n    - --api-key\n    - PLANT\n",
    "other-service": "services:\n  a: {image: vllm/vllm-openai, command: m}\n"
    "  b: {image: db, environment: [DB_PASSWORD=PLANTED-16], command: [--password, PLANTED-17]}\n",
    "manifest": POD + "    args: [m]\n    env:\n    - name: HF_TOKEN\n      value: PLANTED-18\n",
    "short-in-brackets": POD + '    args: [m,\n      "--api-key",\n      "PLANT",\n    ]\n',
    "config": "model: m\ndtype: half\napi-key: [PLANTED-20, PLANTED-21]\n",
    "recipe": "model: m\nflags: --hf-token PLANTED-22\nenvironment: {MY_KEY: PLANTED-23}\n",
}


@pytest.mark.parametrize("text", SECRETS.values(), ids=SECRETS)
def test_diff_shows_no_secret(text, tmp_path):
    launch = read(tmp_path, text)
    wanted = turned_down(launch.recipe)

    diff = describe_change(launch, wanted if launch.format == "config" else with_variable(wanted))

    assert diff.startswith("--- ")
    assert "PLANT" not in diff
