"""The action and the examples as they are written, with real vLLM and a stand-in for Docker.

To be quick, each run is given a few cases.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from tests import scripted_images
from tests.installing import clone, commands_under, files_in, output, write_empty_wheel
from tests.support import ROOT, faults
from tqconf.machine.gpus import LOCKS

pytestmark = pytest.mark.installing

WORKFLOW = yaml.safe_load((ROOT / "examples" / "workflow.yml").read_text())
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
FEW_CASES = (
    "suites/kernels/test_format.py suites/engine/test_graphs.py"
    "::test_replayed_verify_step_reads_the_cached_context[preset=4bit_nc-model=dense-speculation=ngram]"
)
FAULT = "verify-graph-drops-context"


@pytest.fixture(scope="module", autouse=True)
def docker(overridden_vllm, tmp_path_factory):
    """Put the stand-in on the PATH, with the workflow's image."""
    images = tmp_path_factory.mktemp("images")
    (image := scripted_images.image_folder(images, WORKFLOW["env"]["IMAGE"])).mkdir()
    output("cp", "--archive", "--link", overridden_vllm, image / "venv")
    (images / "docker").write_text(f'#!/bin/sh\nexec {sys.executable} -I {scripted_images.__file__} "$@"')
    (images / "docker").chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IMAGES", str(images))
        patch.setenv("PATH", f"{images}:{os.environ['PATH']}")
        yield
    shutil.rmtree(images)


@pytest.fixture
def fork(tmp_path):
    """A checkout of vLLM. Its one file is new, since writing over a hard link would reach uv's cache."""
    (tmp_path / "fork" / "vllm").mkdir(parents=True)
    (tmp_path / "fork" / "vllm" / "of_the_fork.py").touch()
    return tmp_path / "fork"


def expand(text, **contexts):
    return re.sub(r"\$\{\{ (\w+)\.([\w-]+) \}\}", lambda found: str(contexts[found[1]][found[2]]), text)


def inputs_of(job):
    step = WORKFLOW["jobs"][job]["steps"][-1]
    return {name: expand(value, env=WORKFLOW["env"], matrix={"arch": 120}) for name, value in step["with"].items()}


@dataclass
class Job:
    status: int
    log: str
    summary: str
    artifact: Path

    @property
    def report(self):
        assert (self.artifact / "report.json").exists(), self.log
        return json.loads((self.artifact / "report.json").read_text())


def run_action(action_path, workspace, inputs, **variables):
    """Run the action's shell steps as GitHub documents it, and return the job with the folder that it would upload."""
    assert inputs.keys() <= ACTION["inputs"].keys()
    inputs = {name: about.get("default") for name, about in ACTION["inputs"].items()} | inputs
    temporary = workspace.with_name("temp")
    temporary.mkdir(exist_ok=True)
    for name in ("env", "summary"):
        (temporary / name).write_text("")
    variables |= {"GITHUB_ACTION_PATH": action_path, "GITHUB_WORKSPACE": workspace, "RUNNER_TEMP": temporary}
    variables |= {"GITHUB_ENV": temporary / "env", "GITHUB_STEP_SUMMARY": temporary / "summary"}
    *steps, upload = ACTION["runs"]["steps"]
    status, log = 0, ""
    for step in steps:
        assert not status or step["if"] == "always()"
        own = {name: expand(value, inputs=inputs) for name, value in step.get("env", {}).items()}
        bash = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
        done = subprocess.run(bash, cwd=workspace, env=os.environ | variables | own, capture_output=True, text=True)
        status, log = status or done.returncode, log + done.stdout + done.stderr
        variables |= dict(line.split("=", 1) for line in (temporary / "env").read_text().splitlines())
    return Job(status, log, (temporary / "summary").read_text(), Path(expand(upload["with"]["path"], env=variables)))


def test_first_run_of_the_workflow_yields_the_baseline_with_which_the_second_passes(fork, tmp_path):
    action, inputs = clone(tmp_path / "action"), inputs_of("emulated")
    inputs["options"] += f" {FEW_CASES}"

    first = run_action(action, fork, inputs)

    assert (first.status, faults(first.report)) == (1, {FAULT}), first.log
    assert f"commit `baseline.toml` of the artifact `tqconf-emulated` as `{inputs['baseline']}`" in first.summary
    assert FAULT in first.summary
    assert (first.artifact / "junit.xml").exists()

    (fork / inputs["baseline"]).parent.mkdir()
    shutil.copy(first.artifact / "baseline.toml", fork / inputs["baseline"])
    second = run_action(action, fork, inputs)

    assert (second.status, second.report["baseline"]["unmatched"]) == (0, []), second.log
    assert "baseline.toml" not in second.summary


def test_variables_and_secrets_reach_the_container_and_no_secret_the_artifact(checkout_with_wheels, fork):
    secret = "open sesame $1 'now'"
    patch = 'test "$VLLM_API_KEY" = "$HF_TOKEN" && test -n "$HF_TOKEN" && test -z "${NOT_NAMED:-}"'
    variables = f"GENESIS_ENABLE_P67=1\n\nHF_TOKEN={secret}\nVLLM_API_KEY\n"
    inputs = inputs_of("emulated") | {"variables": variables, "patch-command": patch, "baseline": ""}
    inputs["options"] = "suites/kernels/test_format.py"

    job = run_action(checkout_with_wheels, fork, inputs, VLLM_API_KEY=secret, NOT_NAMED="1")

    assert (job.status, job.report["environment"]["GENESIS_ENABLE_P67"]) == (0, "1"), job.log
    published = [job.log, job.summary, *(file.read_text() for file in job.artifact.rglob("*.*"))]
    assert "sesame" not in "".join(published)


def test_gpu_job_without_its_gpu_is_incomplete_and_yields_no_baseline(checkout_with_wheels, fork):
    job = run_action(checkout_with_wheels, fork, inputs_of("gpu"))

    assert (job.status, job.report["verdict"]) == (3, "incomplete"), job.log
    assert not (job.artifact / "baseline.toml").exists()


def test_failed_patch_command_is_incomplete(fork):
    job = run_action(ROOT, fork, inputs_of("emulated") | {"patch-command": "false"})

    assert (job.status, "the patch command failed" in job.log) == (3, True)
    assert "incomplete, with no report" in job.summary


def test_suite_is_installed_from_the_index_where_the_wheels_do_not_fit(fork, tmp_path):
    action = clone(tmp_path / "action")
    write_empty_wheel(action / "wheels", "turboquant_conformance", "1", ["built-for-another-python"])
    shutil.copy(ROOT / "tools" / "install.py", action / "wheels")

    job = run_action(action, fork, inputs_of("emulated") | {"options": "--version", "baseline": ""})

    assert (job.status, "built-for-another-python" in job.log) == (0, True), job.log


def test_container_has_the_hosts_folder_of_gpu_locks(fork):
    with tempfile.NamedTemporaryFile("w", dir=LOCKS) as lock:
        print("made on the host", file=lock, flush=True)

        job = run_action(ROOT, fork, inputs_of("gpu") | {"patch-command": f"cat {lock.name}; false"})

    assert "made on the host" in job.log


def installed_in(image):
    """Return what identifies each file of an image's Python. A file that is kept is a hard link to its base's."""
    folder = scripted_images.image_folder(os.environ["IMAGES"], image) / "venv"
    return {(path.relative_to(folder), *content) for path, *content in files_in(folder)}


def test_job_runs_in_the_image_that_the_docs_build(tmp_path):
    build = commands_under("docs/gating.md", "## Docker and Kubernetes")[0]
    (container,) = yaml.safe_load((ROOT / "examples" / "job.yaml").read_text())["spec"]["template"]["spec"][
        "containers"
    ]
    program, *arguments = container["command"]
    variables = [f"--env={each['name']}={each['value']}" for each in container["env"]]
    variables += [f"--env=PYTEST_ADDOPTS=--tq-device=cpu {FEW_CASES}", "--env=PIP_NO_INDEX=1"]  # it is installed

    output("sh", "-c", build, cwd=clone(tmp_path / "checkout"))
    command = ["docker", "run", *variables, "--entrypoint", program, container["image"], *arguments]
    done = subprocess.run(command, capture_output=True, text=True)

    assert done.returncode == 1, done.stdout + done.stderr
    assert FAULT in done.stdout.partition("# TurboQuant conformance")[2]
    assert container["imagePullPolicy"] == "IfNotPresent", "no registry has this image"
    changed = installed_in(WORKFLOW["env"]["IMAGE"]) - installed_in(container["image"])
    assert sorted(str(path) for path, *_ in changed) == [], "the image has to keep the build as it is"
