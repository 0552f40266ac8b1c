"""What a reader hands to the verdict: open questions, the commands before the server, and whose variables it gets."""

import pytest

from tests.recipes.launch_files.files import command, read
from tests.recipes.launch_files.test_formats import LOG, POD, SERVICE

IMAGE = "vllm/vllm-openai:v1"
ARGS = "    args: [m]\n"
QUESTIONS = {  # a phrase of the only question, and whether a failure would prove nothing either
    "./wrap.sh vllm serve m": ("runs through `wrap.sh`", True),
    "uv run vllm serve m": ("runs through `uv`", True),
    "conda run -n a bash -c 'vllm serve m'": ("runs through `conda`", True),
    "./wrap.sh llama-server -m m": ("runs through `wrap.sh`", True),
    "model: m\nlaunch: uv run vllm serve": ("runs through `uv`", True),
    "python -c 'import a' -m vllm.entrypoints.openai.api_server --model m": ("runs through `python`", True),
    "$(cat venv)/bin/vllm serve m": ("which program this is", True),
    "docker exec box vllm serve m": ("runs the server in a container", True),
    "python mine.py --model m --kv-cache-dtype fp8": ("not a known server", True),
    "cd /srv/fork; python -m vllm.entrypoints.openai.api_server --model m": ("from the folder that it starts in", True),
    f"docker run -v $(cat where) {IMAGE} m": ("may cover the image's code", True),
    f"docker run {IMAGE} vllm serve m": ("would take `vllm` for a model", False),
    f"docker run --env-file gone.env {IMAGE} m": ("gone.env, which is not at hand", False),
    "source /gone/set_env.sh; vllm serve m": ("set_env.sh, which is not at hand", False),
    SERVICE + "    command: m\n    env_file: gone.env": ("gone.env, which is not at hand", False),
    POD + ARGS + "    envFrom: [{secretRef: {name: s}}]": ("takes variables from the cluster", False),
    POD + ARGS + "    envFrom: [{configMapRef: {name: c}}]": ("takes variables from the cluster", False),
    "NCCL_ALGO=$(cat algo) vllm serve m": ("NCCL_ALGO was left out", False),
    "bash -lc 'vllm serve m'": ("reads your profile", False),
    "#!/bin/sh\n[[ a = a ]] && A=1\nvllm serve m": ("`sh` runs this script", False),
    '[ -n "${UNSET:-}" ] || exit 1\nvllm serve m': ("exits before it starts the server", False),
    "set -e\nf() { [ a = b ] && A=1; }\nf\nvllm serve m": ("line 3: with these variables", False),
    "set -e; ( [ a = b ] && A=1 ); vllm serve m": ("exits before it starts the server", False),
    "set -eo pipefail; { [ a = b ] && echo; } | cat; vllm serve m": ("exits before it starts the server", False),
    "set -e; f() { shift 2; }; f a; vllm serve m": ("exits before it starts the server", False),
    "set -u; echo $UNSET; vllm serve m": ("exits before it starts the server", False),
    SERVICE + "    command: m\n    environment: ['HF_TOKEN=${UNSET:?}']": ("$UNSET has to be set", False),
    "#!/bin/bash\r\nvllm serve m\r\n": ("saved for Windows", False),
    "vllm serve m --x \u2018a\u2019": ("typographic quotes", False),
    LOG + "{'model': 'm'}": ("does not show the server's environment variables", False),
    "model: m\ndtype: half": ("The command that names it may add flags", False),
    "vllm serve m --config off.yaml": ("older releases of vLLM ignore it", False),
}
CERTAIN = [
    "#!/bin/bash\nset -euo pipefail\n[ a = b ] && A=1\nexec vllm serve m --port $(cat port)",
    "sudo -u llm numactl -N 0 --membind=0 taskset -c 0-7 nice -n 5 timeout 1h vllm serve m",
    "CUDA_VISIBLE_DEVICES=$(cat gpu) HF_TOKEN=$(cat token) nohup vllm serve m > server.log 2>&1 &",
    "set -e; { [ a = b ] && echo; } | cat; shift || true; vllm serve m",
    "cd /srv/models && vllm serve m",
    "python3 -u -m vllm.entrypoints.openai.api_server --model m",
    f"docker rm -f llm; docker pull {IMAGE}; docker run -v cache:/root/.cache {IMAGE} m",
    SERVICE + "    command: m\n    environment: [HF_TOKEN=$UNSET]",
    POD + ARGS + "    env: [{name: HF_TOKEN, valueFrom: {secretKeyRef: {name: s, key: k}}}]",
]
SETUP = [
    "python3 patch.py",
    "uv pip install -U vllm",
    "sed -i s/a/b/ x.py",
    "sudo cp a.py b.py",
    "git pull",
    "./test",
    "source .venv/bin/activate",
    "conda activate llm",
    "echo x > site-packages/a.py",
    "{ echo x; } >> a.pth",
    "tee a.py",
    "rm -r site-packages/flashinfer",
    "curl -sSLo a.py localhost/a.py",
    "docker build -t a .",
]
HIDDEN_SETUP = [
    "A=$(python3 patch.py)",
    "[[ -n $(python3 patch.py) ]]",
    "cat <(python3 patch.py)",
    "cat <<EOF\n$(python3 patch.py)\nEOF",
    "for a in $(python3 patch.py); do :; done",
    "if python3 patch.py; then :; fi",
    "f() { python3 patch.py; }; f",
    "sh -c 'echo; python3 patch.py'",
]
HARMLESS = (
    "echo up | tee -a server.log; mkdir -p logs; sleep 1; sudo nvidia-smi -pl 250 > /dev/null 2>&1; hf download m\n"
    "docker stop llm; rm -f server.pid; curl -sf localhost:8000/health; command -v vllm; exec > >(tee out.log)"
)


@pytest.mark.parametrize("text", QUESTIONS)
def test_what_was_assumed_is_an_open_question(text, tmp_path):
    (tmp_path / "off.yaml").write_text("async-scheduling: false\nenforce-eager: false")
    phrase, about_the_subject = QUESTIONS[text]

    (question,) = read(tmp_path, text).open_questions

    assert phrase in question.found
    assert question.about_the_subject == about_the_subject


@pytest.mark.parametrize("text", CERTAIN)
def test_plain_deployment_leaves_nothing_open(text, tmp_path):
    launch = read(tmp_path, text)

    assert (command(launch), launch.open_questions, launch.setup) == ("m", (), ())


@pytest.mark.parametrize("line", SETUP)
def test_command_that_may_change_the_build_is_listed(line, tmp_path):
    launch = read(tmp_path, f"{HARMLESS}\n{line}\nvllm serve m\npython3 later.py")

    assert (launch.setup, launch.open_questions, launch.notes) == ((line,), (), ())


@pytest.mark.parametrize(
    "text",
    [
        *(f"{line}\nvllm serve m" for line in HIDDEN_SETUP),
        f"python3 patch.py\ndocker run {IMAGE} m",
        f"docker run --entrypoint bash {IMAGE} -c 'python3 patch.py && vllm serve m'",
        SERVICE + "    entrypoint: [sh, -c, 'python3 patch.py; exec vllm serve m']",
        SERVICE + "    command: m\n    post_start: [{command: python3 patch.py}]",
        POD + ARGS + "    lifecycle: {postStart: {exec: {command: [python3, patch.py]}}}",
        POD + ARGS + "  initContainers: [{command: [sleep, '1']}, {command: [sh, -c], args: [python3 patch.py]}]",
    ],
)
def test_command_before_the_server_is_found_wherever_it_stands(text, tmp_path):
    assert read(tmp_path, text).setup == ("python3 patch.py",)


def test_image_that_compose_builds_is_listed(tmp_path):
    assert read(tmp_path, SERVICE + "    command: m\n    build: .").setup == ("docker compose build a",)


def test_command_before_the_server_shows_no_secret(tmp_path):
    launch = read(tmp_path, "HF_TOKEN=PLANTED-40 python3 get.py --api-key PLANTED-41\nvllm serve m")

    assert launch.setup == ("HF_TOKEN=*** python3 get.py --api-key ***",)


@pytest.mark.parametrize(
    "text",
    [
        f"docker run -v a:/a -v /b --tmpfs /c:rw --mount type=bind,src=$(cat d),dst=/d {IMAGE} m",
        SERVICE + "    command: m\n    volumes: [aa:/a, /b, {type: tmpfs, target: /c}, $UNSET:/d]\nvolumes: {aa: }",
        POD + ARGS + "    volumeMounts: [" + ", ".join(f"{{name: {x}, mountPath: /{x}}}" for x in "abcd") + "]\n"
        "  volumes: [{name: a, hostPath: {path: /x}}, {name: b, configMap: {name: b}}, {name: c, emptyDir: {}}]",
    ],
    ids=["docker", "compose", "manifest"],
)
def test_every_mount_is_listed(text, tmp_path):
    assert sorted(read(tmp_path, text).server.container.mounts) == ["/a", "/b", "/c", "/d"]


def test_search_paths_are_kept_even_if_partly_unknown(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "/bin")
    monkeypatch.delenv("PYTHONPATH", raising=False)

    launch = read(tmp_path, "PATH=/a:$PATH; export PYTHONPATH=/b:$PYTHONPATH LD_PRELOAD=$(cat c)/c.so; vllm serve m")

    assert launch.variables == {"PATH": "/a:/bin", "PYTHONPATH": "/b:", "LD_PRELOAD": "?/c.so"}
    assert "output of a command" in launch.why_cannot_start


@pytest.mark.parametrize("is_set", [True, False])
@pytest.mark.parametrize(
    ("text", "inherits"),
    [
        ("vllm serve m", True),
        ("model: m", True),
        ("(unset KV); env -u OTHER bash -c 'vllm serve m'", True),
        ("sudo -E vllm serve m", True),
        ("unset KV; vllm serve m", False),
        ("unset KV; bash -c 'vllm serve m'", False),
        ("KV=1; export -n KV; vllm serve m", False),
        ("env -i vllm serve m", False),
        ("nice env --unset=KV vllm serve m", False),
        ("sudo vllm serve m", False),
        ("sudo -i vllm serve m", False),
        ("model: m\nlaunch: sudo -u llm vllm serve", False),
        (f"docker run {IMAGE} m", False),
        (f"model: m\nlaunch: docker run {IMAGE}", False),
        (SERVICE + "    command: m", False),
        (POD + ARGS, False),
        (LOG + "{'model': 'm'}", False),
    ],
)
def test_which_servers_get_the_callers_variables(text, inherits, is_set, tmp_path, monkeypatch):
    if is_set:
        monkeypatch.setenv("KV", "1")

    launch = read(tmp_path, text)

    assert (launch.inherits("KV"), "KV" in launch.variables) == (inherits, False)


@pytest.mark.parametrize("text", [f"docker run -e KV {IMAGE} m", SERVICE + "    command: m\n    environment: [KV]"])
def test_variable_that_is_passed_by_name_is_the_containers_own(text, tmp_path, monkeypatch):
    monkeypatch.setenv("KV", "1")

    launch = read(tmp_path, text)

    assert (launch.inherits("KV"), launch.variables) == (False, {"KV": "1"})
