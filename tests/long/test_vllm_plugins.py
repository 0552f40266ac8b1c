"""A patched vLLM is judged as it serves. One run on real vLLM 0.35.0, with no GPU, carries all the plugins."""

import fcntl
import json
import logging
import os
import sys
from importlib.metadata import EntryPoint
from types import SimpleNamespace

import pytest

from tests.support import Ran, outcomes, vllm_python
from tools.planting import EditedBuild
from tqconf.outcomes.errors import HarnessError
from tqconf.spec.target import Target

pytestmark = pytest.mark.workflows

BACKEND = "vllm/v1/attention/backends/turboquant_attn.py"
ENTRY_POINTS = """
[vllm.general_plugins]
broken = broken:apply
patches = patches:apply
"""
# Like Genesis, it rewrites a file that is already imported. Without graphs for verify steps, ENG-4 passes.
PATCHES = f"""
import json, logging, os, sys
from pathlib import Path

HERE = Path(__file__).parent
log = logging.getLogger("genesis.apply_all")

def apply():
    seen = {{
        "argv": sys.argv,
        "api server": "vllm.entrypoints.cli.serve" in sys.modules,
        "engine core": "vllm.v1.engine.core" in sys.modules,
        "inherited": "SET_BY_PLUGIN" in os.environ,
    }}
    with open(HERE / "loads.jsonl", "a") as loads:
        print(json.dumps(seen), file=loads)
    os.environ["SET_BY_PLUGIN"] = "1"

    import vllm.v1.attention.backends.turboquant_attn

    backend = HERE / {BACKEND!r}
    text = backend.read_text()
    backend.write_text(text.replace("Support.UNIFORM_BATCH", "Support.UNIFORM_SINGLE_TOKEN_DECODE"))

    if "--speculative-config" in sys.argv:
        log.info("[Genesis] applied: P67 verify kernel — done")
    else:
        log.info("[Genesis] skipped: P67 verify kernel — no speculation")
    log.info("[Genesis] skipped: P5 page size — opt-in: set GENESIS_ENABLE_P5=1")
    log.warning("[Genesis] DRIFT skipped: P22 buffers — no anchor; upstream moved it")
    log.error("[Genesis] FAILED: P8 capacity — cannot write")
"""


def run_on_a_fresh_copy(python, folder):
    EditedBuild("vllm", python=python).write(folder)
    (folder / "patches-1.dist-info").mkdir()
    (folder / "patches-1.dist-info" / "METADATA").write_text("Name: patches\nVersion: 1\n")
    (folder / "patches-1.dist-info" / "entry_points.txt").write_text(ENTRY_POINTS)
    (folder / "patches.py").write_text(PATCHES, encoding="utf-8")
    (folder / "broken.py").write_text("import a_missing_dependency\n")

    Ran(folder, "--tq-device=cpu", "-k", "replayed_verify and ngram", command=[python, "-m", "tqconf", "run"])


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """The first run on a private copy of vLLM. The processes of `-n` share it, so that it happens once."""
    python = vllm_python("0.35.0")
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "patched-vllm"
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            run_on_a_fresh_copy(python, folder)
    report = json.loads((folder / "report" / "report.json").read_text())
    loads = [json.loads(line) for line in (folder / "loads.jsonl").read_text().splitlines()]
    return SimpleNamespace(report=report, subject=report["subject"], loads=loads)


def test_plugin_that_cannot_be_imported_is_reported(first_run):
    assert first_run.subject["failed plugins"].startswith("broken: cannot be imported, ModuleNotFoundError")
    assert "a_missing_dependency" in first_run.subject["failed plugins"]
    assert "broken" not in first_run.subject["plugins"]


def test_plugins_see_the_command_line_of_a_server(first_run):
    assert first_run.subject.get("patches") == "P67"
    assert all(load["argv"][1] == "serve" and "--kv-cache-dtype" in load["argv"] for load in first_run.loads)


def test_skipped_and_failed_patches_are_listed(first_run):
    assert first_run.subject["skipped patches"] == "P22: no anchor, upstream moved it; P5: not switched on"
    assert first_run.subject["failed patches"] == "P8: cannot write"


def test_first_run_judges_the_rewritten_files(first_run):
    assert first_run.subject["edited files"] == BACKEND
    assert outcomes(first_run.report) == {"passed"}
    assert first_run.report["results"][0]["facts"]["graph mode"] == "PIECEWISE"


def test_engine_core_follows_the_api_server_and_inherits_its_environment(first_run):
    first, last = first_run.loads[0], first_run.loads[-1]

    assert (first["api server"], first["inherited"]) == (True, False)
    assert (last["engine core"], last["inherited"]) == (True, True)


def raises():
    raise RuntimeError("no such anchor")


def exits():
    sys.exit(0)


@pytest.mark.parametrize(("function", "reason"), [("raises", "RuntimeError: no such anchor"), ("exits", "SystemExit")])
def test_plugin_that_stops_a_server_is_named_and_stops_the_cases(function, reason):
    from tqconf.subjects.vllm.plugins import GENERAL, PluginReport, watching

    report = PluginReport()
    with watching(report):
        EntryPoint("mine", f"{__name__}:{function}", GENERAL).load()()

    assert report.describe()["failed plugins"].startswith(f"mine: stops the server with {reason}")
    with pytest.raises(HarnessError, match=f"the plugin mine stops the server with {reason}"):
        report.check_server_starts()


def test_what_genesis_catches_or_leaves_to_its_summary_is_reported():
    from tqconf.subjects.vllm.plugins import PluginReport, watching

    results = [
        SimpleNamespace(name="PN7 title", status="skipped", reason="too old"),
        SimpleNamespace(name="PN9 title", status="skipped", reason="already applied (marker present)"),
    ]
    log = logging.getLogger("genesis.plugin")
    report = PluginReport()
    with watching(report):
        log.info("Genesis %s", SimpleNamespace(results=results))
        log.error("[Genesis] EXCEPTION in %s", "P4 hybrid", exc_info=KeyError("layers"))
        log.error("[Genesis plugin] register() failed: %s", "no registry")

    assert report.describe() == {
        "plugins": "none",
        "patches": "PN9",
        "failed plugins": "Genesis: register() failed: no registry",
        "failed patches": "P4: KeyError('layers')",
        "skipped patches": "PN7: too old",
    }


def test_recipe_gives_the_command_line():
    from tqconf.subjects.vllm.startup import command_line

    arguments = ("org/model", "--kv-cache-dtype", "turboquant_k8v4")

    assert command_line(Target("vllm", 120, None, arguments))[1:] == ["serve", *arguments]


@pytest.mark.parametrize(("rewrites", "starts", "settles"), [(0, 1, True), (2, 3, True), (9, 4, False)])
def test_api_server_starts_until_the_files_stay_the_same(tmp_path, monkeypatch, rewrites, starts, settles):
    from tqconf.subjects.vllm import startup

    started = []

    def start(target):
        started.append(target)
        (tmp_path / "module.py").write_text("#" * min(len(started), rewrites))
        return startup._ApiServer()

    (tmp_path / "module.py").touch()
    monkeypatch.setattr(startup, "_start_api_server", start)
    monkeypatch.setattr(startup, "CACHE", tmp_path)
    monkeypatch.setenv("PYTEST_XDIST_TESTRUNUID", "one run")
    (tmp_path / "plugins").mkdir()

    first, second = (startup._settle_once(Target("vllm", 120, None), tmp_path) for _ in range(2))

    assert len(started) == starts
    assert first == second
    assert ("failed patches" not in second.report.describe()) == settles
