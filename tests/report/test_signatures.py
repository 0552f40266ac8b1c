"""A baseline excuses a failure however the suite words it, and never another failure."""

import sys
import time
from types import SimpleNamespace

import pytest

from tests.report.samples import report_of
from tqconf.outcomes.blame import blame_for_death
from tqconf.outcomes.errors import Refused, Violation
from tqconf.outcomes.measurements import Notes
from tqconf.outcomes.watchdog import Death
from tqconf.plugin.recording import result_of
from tqconf.report.expectations import load_baseline, write_expectations
from tqconf.report.files import write_report
from tqconf.servers.process import Command, ServerProcess
from tqconf.servers.transport import Transport
from tqconf.spec.target import Target

CASE = "suites/engine/test_x.py::test_a"


def report_with(error):
    run = SimpleNamespace(collected=SimpleNamespace(cases={CASE: "ENG-1"}), target=Target("vllm", 120, None))
    return report_of([result_of(run, CASE, error, Notes())])


@pytest.fixture(params=["report", "expectations"])
def excuses(request, tmp_path):
    def excuses(old, new):
        write_report(report_with(old), tmp_path)
        write_expectations(report_with(old), tmp_path / "expectations")
        baseline = load_baseline(tmp_path if request.param == "report" else tmp_path / "expectations")
        return baseline.compare(report_with(new)).as_expected == 1

    return excuses


def crash(message):
    return Violation("crash", message)


def test_reworded_message_is_the_same_failure(excuses):
    assert excuses(Violation("slot-size", "a slot has 9 bytes, not 8"), Violation("slot-size", "The slot is too big."))
    assert not excuses(Violation("slot-size", "wrong"), Violation("wrong-layers", "wrong"))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("KeyError: 3 (at a.py:1 in f)", "KeyError: 14 (at b.py:9 in g)"),
        ("OSError: no /tmp/tmpabc/config.json", "OSError: no /var/tmp/tmpxyz/config.json"),
        ("ValueError: <Foo at 0x7f3a9c> in cmpl-9fe2ab77c1", "ValueError: <Foo at 0x5bd011> in cmpl-ab03c4d9ee"),
    ],
)
def test_numbers_folders_and_addresses_may_vary(excuses, old, new):
    assert excuses(crash(old), crash(new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (crash("KeyError: 3"), crash("TypeError: no")),
        (crash("KeyError: 3"), crash("KeyError: 3 is not a layer")),
        (crash("AttributeError: 'Impl' has no attribute 'a'"), crash("AttributeError: 'Spec' has no attribute 'b'")),
        (crash("AssertionError:  (at a.py:1 in build)"), crash("AssertionError:  (at a.py:7 in forward)")),
        (Refused("ValueError: no hybrid models"), Refused("ValueError: no speculation")),
        (blame_for_death(Death(-11)), blame_for_death(Death(-6))),
    ],
)
def test_one_crash_does_not_hide_another(excuses, old, new):
    assert excuses(old, old)
    assert not excuses(old, new)


def death_of_a_server(folder, last_line, wording="the server stopped answering (RemoteProtocolError)"):
    """Return the failure of a request to a real process, which has ended after this line of Python."""
    process = ServerProcess(Command([sys.executable, "-c", last_line]), folder / "server.log")
    try:
        while process.alive:
            time.sleep(0.02)
        transport = Transport("http://127.0.0.1:1", 1, explain=process.root_cause)  # it sends nothing
        return transport.failure("crash", wording, "disconnected")
    finally:
        process.stop()


def test_servers_crash_is_told_by_the_error_in_its_log(excuses, tmp_path):
    old = death_of_a_server(tmp_path, "raise RuntimeError('the block table is too short')")
    reworded = death_of_a_server(tmp_path, "raise RuntimeError('the block table is too short')", "It went away")
    other = death_of_a_server(tmp_path, "raise RuntimeError('the sampler got no logits')")

    assert (excuses(old, reworded), excuses(old, other)) == (True, False)


def test_last_line_of_a_log_without_an_error_may_vary(excuses, tmp_path):
    assert excuses(*(death_of_a_server(tmp_path, f"print({line!r})") for line in ("slot is idle", "new prompt")))
