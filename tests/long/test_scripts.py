"""Run the scripts of `repro --script` on vLLM 0.35.0: as it is, and with all patches.

On a GPU they run side by side, where none of this project can be imported. Add -rP to see what each one printed.
"""

import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import psutil
import pytest

from tests.support import ROOT, vllm_python
from tools.planting import EditedBuild, edits_of
from tqconf.machine.gpus import GIB, visible_gpus
from tqconf.scripts.assembly import assemble, scripted_faults

pytestmark = pytest.mark.workflows

SLUGS = list(scripted_faults())
# One measures the GPU's memory at 262,144 tokens, and the other boots an engine.
NOT_EMULATED = {"long-prefill-out-of-memory", "one-token-prompt-keeps-placeholders"}
EDITS = {"stock": (), "patched": edits_of()}
ABSENT = {"stock": set(), "patched": set(SLUGS)}
OUR_PACKAGES = ["reference_backend", "reference_kernels", "suites", "tools", "tqconf"]
BYTES_PER_SCRIPT = 4 * GIB  # of the GPU and of the host; only two scripts come near it


class Workplace:
    """A folder with the scripts and the builds."""

    def __init__(self, folder):
        self.folder = folder
        self.python = sys.executable if find_spec("vllm") else vllm_python("0.35.0")
        self.scripts = {slug: f"test_{slug.replace('-', '_')}.py" for slug in SLUGS}
        for slug, name in self.scripts.items():
            (folder / name).write_text(assemble(slug))
        (folder / "stranger").mkdir()
        for package in OUR_PACKAGES:
            (folder / "stranger" / f"{package}.py").write_text("raise ImportError('a script may not import this')")

    def write(self, build):
        if EDITS[build] and not (self.folder / build).exists():
            EditedBuild("vllm", EDITS[build], self.python).write(self.folder / build)

    def run(self, build, *arguments, first_on_path=None, **variables):
        """Run Python on a build. By default, this project's packages raise an error when they are imported."""
        inherited = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
        path = [first_on_path or self.folder / "stranger", self.folder / build, *inherited]
        variables |= {"PYTHONPATH": os.pathsep.join(map(str, path)), "HF_HUB_OFFLINE": "1", "VLLM_PLUGINS": ""}
        started = time.monotonic()
        done = subprocess.run(
            [self.python, "-u", *arguments],
            cwd=self.folder,
            env=os.environ | variables | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )
        return done.returncode, f"{done.stdout}\n(it took {time.monotonic() - started:.0f} s)"


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    return Workplace(tmp_path_factory.mktemp("scripts"))


@pytest.fixture(scope="module")
def gpu_runs(request):
    """Start the run of each selected test, and return their futures by build and slug. No slug stands for pytest."""
    if not (gpus := visible_gpus()):
        pytest.skip("there is no GPU")
    workplace = request.getfixturevalue("workplace")
    selected = [item.callspec.params for item in request.session.items if "gpu_runs" in item.fixturenames]
    for parameters in selected:
        workplace.write(parameters["build"])
    room = min(gpus[0].free_bytes, psutil.virtual_memory().available) // BYTES_PER_SCRIPT
    with ThreadPoolExecutor(max(min(room, os.cpu_count()), 1)) as pool:
        runs = {}
        for parameters in selected:
            build, slug = parameters["build"], parameters.get("slug")
            arguments = [workplace.scripts[slug]] if slug else ["-m", "pytest", "-rA", *workplace.scripts.values()]
            runs[build, slug] = pool.submit(workplace.run, build, *arguments)
        yield runs


@pytest.mark.gpu
@pytest.mark.parametrize("build", EDITS)
def test_scripts_as_tests_of_one_pytest_run_on_a_gpu(gpu_runs, build):
    _, output = gpu_runs[build, None].result()
    print(output)

    passed = re.findall(r"^PASSED test_(\w+)\.py", output, re.MULTILINE)
    convicted = re.findall(r"^E +test_(\w+)\.FaultIsPresent", output, re.MULTILINE)
    assert {name.replace("_", "-") for name in passed} == ABSENT[build]
    assert {name.replace("_", "-") for name in convicted} == set(SLUGS) - ABSENT[build]


@pytest.mark.gpu
@pytest.mark.parametrize("slug", SLUGS)
@pytest.mark.parametrize("build", EDITS)
def test_script_on_a_gpu(gpu_runs, build, slug):
    status, output = gpu_runs[build, slug].result()
    print(output)

    if slug in ABSENT[build]:
        assert (status, "PASS: the fault is absent." in output) == (0, True)
    else:
        assert (status, "FAIL: the fault is present." in output) == (1, True)


@pytest.mark.parametrize("build", EDITS)
def test_scripts_emulated(workplace, build):
    scripts = {slug: name for slug, name in workplace.scripts.items() if slug not in NOT_EMULATED}
    workplace.write(build)

    _, output = workplace.run(build, "-m", "tests.scripts.emulated", *scripts.values(), first_on_path=ROOT)
    print(output)

    expected = [f"exit code {0 if slug in ABSENT[build] else 1}: {name}" for slug, name in scripts.items()]
    assert re.findall("^exit code .*", output, re.MULTILINE) == expected


def test_scripts_import_and_are_skipped_where_there_is_no_device(workplace):
    status, output = workplace.run("stock", "-m", "pytest", *workplace.scripts.values(), CUDA_VISIBLE_DEVICES="")

    assert (status, f"= {len(SLUGS)} skipped" in output) == (0, True), output
