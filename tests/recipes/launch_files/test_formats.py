"""Containers, vLLM's --config file and logs, and the choice among several servers."""

import pytest

from tests.recipes.launch_files.files import command, read
from tqconf.text.bad_input import BadInput

POD = (
    "apiVersion: v1\nkind: Pod\nmetadata: {name: llm}\nspec:\n  containers:\n  - name: a\n    image: vllm/vllm-openai\n"
)
SERVICE = "services:\n  a:\n    image: vllm/vllm-openai\n"
TWO_SERVICES = SERVICE + "    command: one\n  web: {image: nginx}\n  b: {image: vllm/vllm-openai, command: [two]}\n"
LOG = "INFO 12-01 09:00:06 [utils.py:9] non-default args: "
READ = {
    "docker": ("docker run -itp 80:80 --gpus=all -e A --rm vllm/vllm-openai:v1 m -tp 2", "m --tensor-parallel-size 2"),
    "docker-shell": ("podman run -e N=2 --entrypoint sh image -c 'vllm serve m --x $N'", "m --x 2"),
    "compose-string": (
        SERVICE + "    command: >\n      m --x '${UNSET:-a b}'\n      --y $$z\n",
        "m --x 'a b' --y '$z'",
    ),
    "compose-anchor": ("x-a: &a {image: vllm/vllm-openai, command: m --x 1}\nservices: {a: {<<: *a}}", "m --x 1"),
    "compose-entry-point": (
        SERVICE
        + """    environment: {N: 2}\n    entrypoint: [sh, -c, 'vllm serve "$$@" --y $$N', --]\n    command: m""",
        "m --y 2",
    ),
    "compose-llama": (
        "services:\n  a:\n    image: ggml-org/llama.cpp:server\n    command: -m m.gguf -ctv q4_0\n"
        "    environment: [LLAMA_ARG_CACHE_TYPE_K=q8_0, LLAMA_ARG_CACHE_TYPE_V=f16]",
        "m.gguf --cache-type-k q8_0 --cache-type-v q4_0",
    ),
    "manifest": (POD + "    args: [m, --x=$(N)]\n    env: [{name: N, value: '2'}]", "m --x 2"),
    "manifest-config-map": (
        POD + "    args: [m, --config, /etc/c.yaml]\n    volumeMounts: [{name: v, mountPath: /etc}]\n"
        "  volumes: [{name: v, configMap: {name: c}}]\n"
        "---\napiVersion: v1\nkind: ConfigMap\nmetadata: {name: c}\ndata: {c.yaml: 'dtype: half'}",
        "m --dtype half",
    ),
    "config": (
        "model: m\nenforce_eager: true\nasync-scheduling: false\nspeculative-config: {method: mtp}",
        """m --enforce-eager --no-async-scheduling --speculative-config '{"method": "mtp"}'""",
    ),
    "log": (
        LOG + "{'model': 'm', 'async_scheduling': False, "
        "'compilation_config': {'mode': None, 'cudagraph_mode': <CUDAGraphMode.PIECEWISE: 1>}}",
        """m --no-async-scheduling --compilation-config '{"cudagraph_mode": "PIECEWISE"}'""",
    ),
}
REFUSED = {
    SERVICE + "    command: ${MODEL}": "line 4: $MODEL is not set",
    SERVICE + "    command: m --x 1 # y\n    extends: b": "line 5: a extends another service",
    SERVICE + "    command: >\n      m\n      # --x\n      --y": "line 6: compose gives this to no shell",
    SERVICE + "    command: [m, --max-model-len 8]": "line 4: a flag and its value are one word",
    SERVICE + "    command: m --config /c.yaml": "line 4: --config names /c.yaml, which is not at hand",
    POD + "    args: [$(M)]\n    envFrom: [{secretRef: {name: s}}]": "line 9 takes variables from the cluster",
    POD + "    args: ['${MODEL}']": "line 8: nothing fills in this variable",
    POD + "    args:\n    {{- toYaml .Values.args }}": "line 9: this is a template",
    "servingEngineSpec:\n  model: m": "line 1: no compose file, manifest, --config file or recipe has the key",
    "model: m\nport: 1\nengine: {a: b}": "line 3: 'engine' is no flag of vLLM",
    LOG + "{'model': 'm', 'max_mo": "line 1: the arguments are cut short",
    "INFO 12-01 loading\n" * 3: "it seems to be a log",
    TWO_SERVICES: "it has 2 servers: choose with --service among a (line 3), b (line 6)",
}


@pytest.mark.parametrize(("text", "expected"), READ.values(), ids=READ)
def test_format(text, expected, tmp_path):
    assert command(read(tmp_path, text)) == expected


@pytest.mark.parametrize(("text", "reason"), REFUSED.items(), ids=REFUSED.values())
def test_uncertain_file_is_refused(text, reason, tmp_path):
    with pytest.raises(BadInput) as caught:
        read(tmp_path, text)

    assert reason in str(caught.value)


def test_service_is_chosen_by_name_or_number(tmp_path):
    assert [command(read(tmp_path, TWO_SERVICES, service)) for service in ("a", "b", "2")] == ["one", "two", "two"]
    with pytest.raises(BadInput, match="it has no server 'web'"):
        read(tmp_path, TWO_SERVICES, "web")


def test_compose_takes_the_environment_before_its_env_file(tmp_path, monkeypatch):
    (tmp_path / ".env").write_text("MODEL=from-file\nKV=fp8\n")
    monkeypatch.setenv("MODEL", "m")

    assert command(read(tmp_path, SERVICE + "    command: $MODEL --kv-cache-dtype $KV")) == "m --kv-cache-dtype fp8"


def test_command_wins_over_its_config_file(tmp_path):
    (tmp_path / "c.yaml").write_text("max-model-len: 1\nmax-num-seqs: 2\n")

    flags = read(tmp_path, "vllm serve m --max-model-len 8 --config c.yaml").recipe.flags

    assert (flags.value("--max-model-len"), flags.value("--max-num-seqs")) == ("8", "2")


def test_containers_settings_carry_over_to_the_installed_build(tmp_path):
    launch = read(tmp_path, "export OUTSIDE=1\ndocker run -e VLLM_A=1 -e PATH=/x vllm/vllm-openai:v1 m --x 1")

    installed = launch.installed

    assert (installed.arguments, installed.environment) == (["m", "--x", "1"], (("VLLM_A", "1"),))
    assert installed.launch in [(), ("vllm", "serve")]
    assert launch.image == "vllm/vllm-openai:v1"


@pytest.mark.parametrize(
    "text",
    [
        "vllm serve m --api-key PLANTED-30 -sc '{\"token\": PLANTED-30'",
        "export HF_TOKEN=PLANTED-31\nsource $HF_TOKEN.env\nvllm serve $MODEL",
        "vllm serve m --config https://me:PLANTED-32@example.com/c.yaml",
        SERVICE + "    environment: {HF_TOKEN: PLANTED-33, HF_TOKEN: PLANTED-34}",
    ],
    ids=["json", "source", "url", "yaml"],
)
def test_refusal_shows_no_secret(text, tmp_path):
    with pytest.raises(BadInput, match=r"line \d") as caught:
        read(tmp_path, text)

    assert "PLANT" not in str(caught.value)
