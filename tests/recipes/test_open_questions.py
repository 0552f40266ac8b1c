"""What keeps a launch file from SAFE or PASS, although no case has failed."""

import os
import shlex
import sys
from pathlib import Path

import pytest

from tests import llama
from tests.support import ROOT
from tqconf.canaries import CANARIES
from tqconf.canaries.files import GGUF, cached_canary
from tqconf.machine.environment import USER_ENVIRONMENT
from tqconf.machine.gpus import GIB, Gpu
from tqconf.recipes import deployed_model, open_questions
from tqconf.recipes.deployment_inputs import DeploymentInputs, on_canary_like, variables_to_hide
from tqconf.recipes.open_questions import Commands
from tqconf.recipes.recipe_files import read_launch
from tqconf.report.model import OpenQuestion, Report, Result, Scope
from tqconf.servers.engines import vllm

SERVE = "Qwen/Qwen3-8B --kv-cache-dtype turboquant_4bit_nc"
RELEASE = "vllm/vllm-openai:v0.35.0"
STOCK = {"name": "vllm", "version": "0.35.0", "edited files": "none"}
MTP = "a/Qwen3.8-27B --kv-cache-dtype turboquant_4bit_nc --spec-method mtp --spec-tokens 3"
COMMANDS = Commands.of("run.sh", None, ["-m", "sm86", "--tq-device=cpu"], is_check=True, on_canary=False)
POD = f"""apiVersion: v1
kind: Pod
spec:
  containers:
  - image: {RELEASE}
    args: [{", ".join(SERVE.split())}]
    resources:
      limits: {{limits}}
"""
GPU = Gpu(0, "GPU-test", "RTX 3090", 86, "595", 24 * GIB, 24 * GIB, unified=False)


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(vllm, "find_spec", lambda name: True)
    monkeypatch.setattr(deployed_model, "_from_the_hub", lambda name, launch: None)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)

    def read(text):
        (tmp_path / "run.sh").write_text(text)
        return DeploymentInputs.of(read_launch("run.sh"))

    return read


def questions(inputs, subject=STOCK):
    return list(open_questions.about_a_deployment(inputs, subject, COMMANDS))


def environment_with_vllm(folder):
    (folder / "bin").mkdir(parents=True)
    (folder / "bin" / "vllm").write_text(f"#!{folder}/bin/python3\n")
    (folder / "bin" / "vllm").chmod(0o755)
    return folder / "bin"


@pytest.mark.parametrize(
    "text",
    [
        f"vllm serve {SERVE}",
        f"echo start; mkdir -p logs\nHF_HOME=/data VLLM_CACHE_ROOT=/c vllm serve {SERVE} -tp 2 -pp 1",
        f"docker run --gpus all -v /m:/root/.cache/vllm -e HF_TOKEN=abc {RELEASE} {SERVE}",
        f"vllm serve {SERVE} --trust-remote-code --distributed-executor-backend mp",
    ],
)
def test_plain_deployment_leaves_nothing_open(read, text):
    assert questions(read(text)) == []


@pytest.mark.parametrize(
    ("text", "subject", "words"),
    [
        (f"docker run --gpus all vllm/vllm-openai:v0.20.0 {SERVE}", STOCK, "version 0.35.0 was run"),
        (f"docker run --gpus all vllm/vllm-openai:latest {SERVE}", STOCK, "the image vllm/vllm-openai:latest"),
        (f"docker run a/vllm-openai:v0.35.0 {SERVE}", STOCK, "the image a/vllm-openai"),
        (f"docker run {RELEASE} {SERVE}", STOCK | {"edited files": "vllm/a.py"}, "vllm/a.py"),
        (f"docker run {RELEASE} {SERVE}", STOCK | {"foreign plugins": "genesis"}, "genesis"),
        (f"docker run -v /p/a.py:/usr/lib/python3/dist-packages/vllm/a.py {RELEASE} {SERVE}", STOCK, "code mounted"),
        (f"python3 patch.py\nvllm serve {SERVE}", STOCK, "python3 patch.py"),
        (f"source /opt/other/bin/activate\nvllm serve {SERVE}", STOCK, "/opt/other/bin/activate"),
        (f"/opt/other/bin/vllm serve {SERVE}", STOCK, "/opt/other/bin/vllm"),
        (f"PATH=/opt/other/bin:$PATH vllm serve {SERVE}", STOCK, "/opt/other/bin/vllm"),
        (f"PYTHONPATH=/src/fork vllm serve {SERVE}", STOCK, "PYTHONPATH"),
        (f"TRITON_PTXAS_PATH=/opt/ptxas vllm serve {SERVE}", STOCK, "TRITON_PTXAS_PATH"),
        (f"vllm serve {SERVE} --worker-cls a.B", STOCK, "--worker-cls"),
    ],
)
def test_another_build_is_neither_passed_nor_blamed(read, text, subject, words):
    found = questions(read(text), subject)

    assert [question.about_the_subject for question in found if words in question.found] == [True]
    for outcome in ("passed", "failed"):
        report = Report(
            subject, Scope(None, True, "", 0, []), {}, [Result("a", "ENG-2", outcome)], open_questions=found
        )
        assert report.verdict == "incomplete"


def test_other_questions_rule_out_a_pass_and_let_a_failure_stand():
    def verdict(outcome):
        results, found = [Result("a", "ENG-2", outcome)], [OpenQuestion("a", "b")]
        return Report(STOCK, Scope(None, True, "", 0, []), {}, results, open_questions=found).verdict

    assert (verdict("passed"), verdict("failed")) == ("incomplete", "fail")


@pytest.mark.parametrize(
    "flags", ["--kv-offloading-size 8", "-pp 2", "-dp 2", "-tp 2 -dcp 2", "--middleware a.b", "--load-format dummy"]
)
def test_flag_that_no_case_exercises_is_an_open_question(read, flags):
    (question,) = questions(read(f"vllm serve {SERVE} {flags}"))

    assert question.to_settle.startswith("tqconf run --tq-recipe=run.sh")


def test_vllm_of_another_environment_on_the_users_path(read, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(environment_with_vllm(tmp_path / "other")), prepend=os.pathsep)
    assert "other/bin/vllm" in questions(read(f"vllm serve {SERVE}"))[0].found

    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    assert questions(read(f"vllm serve {SERVE}")) == []


def test_the_printed_commands_settle_their_questions(read, monkeypatch):
    on_host = f"export PYTHONPATH=/src/fork:$PYTHONPATH\nvllm serve {SERVE}"
    in_image = (
        f"docker run --gpus all --entrypoint sh -e LD_PRELOAD=/a.so a/vllm:1 -c 'python3 p.py; vllm serve {SERVE}'"
    )
    for text in (on_host, in_image):
        for word in shlex.split(questions(read(text))[0].to_settle):
            if (name := word.partition("=")[0]).isupper():
                monkeypatch.setenv(name, word.partition("=")[2])

        assert questions(read(text)) == []
        monkeypatch.delenv("PYTHONPATH", raising=False)


def test_build_gets_plain_variables_and_nothing_that_names_code(read):
    variables = "LD_PRELOAD=a.so VLLM_LOGGING_CONFIG_PATH=/a GENESIS_FAST_PATH=1 MY_FORK=on PYTEST_ADDOPTS=-x"

    inputs = read(f"{variables} vllm serve {SERVE} --worker-cls a.B")

    assert dict(inputs.recipe.environment) == {"GENESIS_FAST_PATH": "1", "MY_FORK": "on"}
    assert "--worker-cls" not in inputs.recipe.flags


def test_our_variables_reach_only_a_server_that_would_inherit_them(read, monkeypatch):
    monkeypatch.setenv("TQCONF_BACKEND", "1")

    def is_hidden(text):
        return "TQCONF_BACKEND" in variables_to_hide(read(text).launch)

    assert not is_hidden(f"vllm serve {SERVE}")
    assert all(
        map(is_hidden, [f"docker run {RELEASE} {SERVE}", f"env -i vllm serve {SERVE}", f"sudo vllm serve {SERVE}"])
    )


@pytest.mark.parametrize(
    ("image", "was_added", "counts"), [(RELEASE, "", False), ("a/vllm", "1", False), ("a/vllm", "", True)]
)
def test_backend_counts_only_in_an_image_that_has_it(read, monkeypatch, image, was_added, counts):
    monkeypatch.setenv("TQCONF_IMAGE", image)
    monkeypatch.setenv("TQCONF_SUITE_WAS_ADDED", was_added)
    monkeypatch.setenv("TQCONF_BACKEND", "1")  # as the image's own

    inputs = read(f"docker run -e TQCONF_BACKEND=1 {image} {SERVE}")

    assert ("TQCONF_BACKEND" in dict(inputs.recipe.environment)) == counts
    assert ("TQCONF_BACKEND" not in variables_to_hide(inputs.launch)) == counts


def test_log_is_of_another_build_unless_it_states_this_version():
    inputs = DeploymentInputs.of(read_launch(str(ROOT / "tests" / "launch" / "server.log")))

    assert any(question.about_the_subject and "version" in question.found for question in questions(inputs))


@pytest.mark.parametrize(
    ("flags", "names_a_target", "ran", "fault"),
    [
        (MTP, True, [], "one-token-prompt-keeps-placeholders"),
        (MTP, True, ["suites/e2e/test_traffic.py::test_answers_under_traffic[a]"], None),
        (f"{MTP} --max-num-seqs 1", True, [], None),
        (SERVE.replace("4bit_nc", "k8v4"), False, [], "ampere-key-clip"),
        (SERVE.replace("4bit_nc", "k8v4"), True, [], None),
        (SERVE, False, [], None),
    ],
)
def test_known_fault_that_could_not_be_looked_for(read, flags, names_a_target, ran, fault):
    inputs = read(f"vllm serve {flags}")
    results = [Result(case, "E2E-22", "passed") for case in ran]

    found = list(open_questions.faults_not_looked_for(inputs.recipe, inputs.model, results, names_a_target, COMMANDS))

    assert fault in str(found) if fault else found == []


@pytest.mark.parametrize(
    ("flags", "gpu", "names_a_target", "words"),
    [
        ("", None, False, None),
        ("-ngl 0", None, False, None),
        ("-ngl 99", None, False, "served on the CPU"),
        ("", None, True, "served on the CPU"),
        ("-ngl 99", GPU, False, "this build finds none"),
        ("-ngl 0", GPU, True, "keep the server off the GPU"),
    ],
)
def test_llama_server_for_a_gpu_is_not_passed_on_a_cpu(read, monkeypatch, flags, gpu, names_a_target, words):
    monkeypatch.setattr("tqconf.servers.launcher.gpus_of", lambda recipe, gpu: [gpu])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    recipe = read(f"{llama.llama_server()} -m dense-canary {llama.QUANTIZED} {flags}").launch.recipe

    found = list(open_questions.about_the_gpu(on_canary_like(None, recipe), gpu, names_a_target, COMMANDS))

    assert words in str(found) if words else found == []


def test_speculation_that_the_canary_drops_is_an_open_question(read):
    inputs = read(f"llama-server -m Qwen3-8B.gguf {llama.QUANTIZED} --spec-type draft-eagle3")
    served = inputs.on_canary(inputs.recipe, gpus=1)

    (question,) = open_questions.about_the_canary(inputs.recipe, served, inputs.model, COMMANDS)

    assert "without speculation" in question.found


def test_canary_loses_the_flags_that_it_cannot_boot_with(read):
    flags = "--max-model-len 524288 --enable-extensible-kv-cache --model-loader-extra-config '{}'"
    inputs = read(f"vllm serve {SERVE} {flags}")

    served = inputs.on_canary(inputs.recipe, gpus=1)

    assert served.settings.context == 262144
    assert not {"--enable-extensible-kv-cache", "--model-loader-extra-config"} & {*served.flags.names}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"docker run {RELEASE} {SERVE}", "gives it none"),
        (f"docker run --gpus device=0 {RELEASE} {SERVE} -tp 2", "needs 2 GPUs, and the file gives it 1"),
        (f"docker run --gpus 1 {RELEASE} {SERVE} -tp 2", "needs 2 GPUs"),
        (f"CUDA_VISIBLE_DEVICES=1 vllm serve {SERVE} -tp 2", "needs 2 GPUs"),
        (f"docker run --gpus all --memory 512m {RELEASE} {SERVE}", "0.5 GiB of RAM"),
        (POD.format(limits="{nvidia.com/gpu: 1, memory: 512Mi}"), "0.5 GiB of RAM"),
        (POD.format(limits="{nvidia.com/gpu: 0}"), "gives it none"),
        (f"vllm serve {SERVE} --enable-lora", "--enable-lora"),
        (f"vllm serve {SERVE} --spec-model a/small --spec-tokens 3", "a/small"),
    ],
)
def test_what_the_server_needs_and_may_not_get(read, text, words):
    (question,) = questions(read(text))

    assert words in question.found


@pytest.mark.parametrize(("second_gpu", "count"), [(0, 1), (1, 0)])
def test_second_server_on_the_same_gpu(read, tmp_path, second_gpu, count):
    servers = [f"CUDA_VISIBLE_DEVICES={gpu} vllm serve {SERVE} &\n" for gpu in (0, second_gpu)]
    (tmp_path / "two.sh").write_text("".join(servers))

    assert len(questions(DeploymentInputs.of(read_launch("two.sh", "2")))) == count


@pytest.mark.parametrize(
    ("text", "missing"),
    [
        ("llama-server -m dense-canary --slot-save-path ./slots", "--slot-save-path ./slots"),
        ("llama-server -m dense-canary --slot-save-path ./here", None),
        (f"vllm serve {SERVE} --chat-template ./chat.jinja", "--chat-template"),
        (f"vllm serve {SERVE} --chat-template /on/another/machine.jinja", None),
        (f"docker run -v ./here:/model {RELEASE} /models/Qwen3-8B", "--model /models/Qwen3-8B"),
        (f"docker run -v ./here:/models {RELEASE} /models/Qwen3-8B", "--model /models/Qwen3-8B"),
        (f"docker run -v /on/another/machine:/models {RELEASE} /models/Qwen3-8B", None),
    ],
)
def test_file_that_the_real_server_will_not_find(read, tmp_path, text, missing):
    (tmp_path / "here").mkdir()

    found = list(open_questions.about_its_files(read(text).launch, COMMANDS))

    assert missing in str(found) if missing else found == []


@pytest.mark.parametrize(("flags", "loads"), [("", True), ("--override-kv llama.attention.head_count_kv=int:4", False)])
def test_model_that_is_here_has_to_load(read, tmp_path, monkeypatch, flags, loads):
    monkeypatch.setenv("PATH", str(llama.llama_server().parent), prepend=os.pathsep)
    monkeypatch.setitem(USER_ENVIRONMENT, "PATH", os.environ["PATH"])
    (tmp_path / "model.gguf").symlink_to(cached_canary(CANARIES["dense"], gguf=True) / GGUF)

    found = list(open_questions.about_loading(read(f"llama-server -m model.gguf {flags}").recipe, COMMANDS))

    assert found == [] if loads else "did not start on the CPU" in str(found)


def test_flag_that_changes_the_model_is_not_passed_on_a_canary(read):
    inputs = read(f"llama-server -m dense-canary {llama.QUANTIZED} --rope-freq-base 10")

    (question,) = open_questions.about_the_canary(
        inputs.recipe, inputs.on_canary(inputs.recipe, 1), inputs.model, COMMANDS
    )

    assert "--rope-freq-base" in question.found
