import re
import subprocess
import sys
import time
from contextlib import closing
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tqconf.e2e.built_in import canary_server
from tqconf.outcomes.errors import HarnessError, NotApplicable, Violation
from tqconf.servers.booting import TimeLimits
from tqconf.servers.engines.base import Recipe
from tqconf.servers.engines.vllm import VLLM
from tqconf.servers.pool import ServerPool
from tqconf.servers.ports import reserve_port
from tqconf.servers.process import Command, ServerProcess
from tqconf.servers.server_spec import ServerSpec

SCRIPT = str(Path(__file__).with_name("scripted_server.py"))


def server_with(preset):
    return ServerSpec.of(Recipe(preset, VLLM, "model").with_flags(f"--kv-cache-dtype=turboquant_{preset}"))


TESTED = server_with("4bit_nc")
CONTROL = TESTED.control


def room_for(count):
    return SimpleNamespace(
        gpu=None,
        share=lambda recipe: Fraction(1, count) if count else 2,
        capacity=lambda recipe: count,
        describe=lambda recipe: "no more",
    )


def servers(logs, tested="good", control="good", wanted=(TESTED,), seconds=30, progress=lambda line: None):
    class Scripted:
        boots_side_by_side = True

        def command(self, recipe, port):
            return Command([sys.executable, SCRIPT, str(port), tested if recipe.settings.cache else control])

    limits = TimeLimits(seconds)
    return closing(ServerPool(Scripted(), room_for(2), wanted, logs, limits, progress))


def started(logs):
    return [
        int(pid)
        for log in logs.glob("*.log")
        for pids in re.findall(r"pids (.*)", log.read_text())
        for pid in pids.split()
    ]


def survivors(logs):
    assert started(logs)
    return [pid for pid in started(logs) if psutil.pid_exists(pid)]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_servers_boot_together_are_shared_and_leave_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{reserve_port()}")
    lines = []
    with servers(tmp_path, tested="stubborn", wanted=[TESTED, CONTROL], progress=lines.append) as running:
        assert running.get(TESTED).generate([7], 1).tokens == [7]
        assert [line.split()[0] for line in lines] == ["starting", "starting", "4bit_nc", "4bit_nc-control"]
        assert running.get(CONTROL).info().model == "scripted"
    assert len(started(tmp_path)) == 4
    assert survivors(tmp_path) == []


def test_first_servers_can_boot_before_a_case_waits_for_them(tmp_path):
    lines = []
    with servers(tmp_path, wanted=[TESTED, CONTROL], progress=lines.append) as running:
        running.begin_with(TESTED)
        running.begin_with(CONTROL)
        assert [line.split()[0] for line in lines] == ["starting", "starting"]
        assert running.get(TESTED).generate([7], 1).tokens == [7]
    assert len(started(tmp_path)) == 4


def test_the_least_recently_used_server_makes_room(tmp_path):
    with servers(tmp_path) as running:
        tested, control = running.get(TESTED), running.get(CONTROL)
        running.get(TESTED)
        running.get(server_with("k8v4"))
        assert (tested.healthy(), control.healthy()) == (True, False)


def test_boot_failure_names_the_first_cause(tmp_path):
    with servers(tmp_path, tested="no-boot") as running:
        for _ in range(2):
            with pytest.raises(Violation, match="does not boot: ValueError: the first cause"):
                running.get(TESTED)
    assert len(started(tmp_path)) == 4  # it is not tried again
    assert survivors(tmp_path) == []


def test_boot_failure_is_an_error_when_the_control_fails_too(tmp_path):
    with (
        servers(tmp_path, "no-boot", "no-boot") as running,
        pytest.raises(HarnessError, match="not TurboQuant's fault"),
    ):
        running.get(TESTED)


def test_build_that_does_not_know_dflash2_is_not_blamed_and_needs_no_control(tmp_path):
    spec = canary_server("hybrid", "4bit_nc", 2400, "dflash2")

    with servers(tmp_path, "no-dflash2", wanted=[spec]) as running, pytest.raises(NotApplicable, match="no DFlash2"):
        running.get(spec)

    assert len(list(tmp_path.glob("*.log"))) == 1


def test_crash_is_a_failure_with_its_cause_and_the_next_case_gets_a_new_server(tmp_path):
    with servers(tmp_path) as running:
        with pytest.raises(Violation, match="AssertionError: allocation from") as caught:
            running.get(TESTED).generate([666], 1)
        assert caught.value.fault == "workspace-locked-decode"
        assert running.get(TESTED).generate([5], 1).tokens == [5]
    assert survivors(tmp_path) == []


@pytest.mark.parametrize(
    ("mode", "error", "text"),
    [
        ("500", Violation, "HTTP 500"),
        ("hang", Violation, "no answer within"),
        ("400", HarnessError, "HTTP 400"),
        ("garbled", HarnessError, "not a JSON object"),
        ("cut-off", Violation, "stopped answering"),
        ("only-pings", Violation, "no answer within"),
        ("429", HarnessError, "too busy"),
        ("endless", Violation, "far beyond max_tokens"),
        ("endless-and-empty", Violation, "no answer within"),
    ],
)
def test_bad_answers(tmp_path, mode, error, text):
    with servers(tmp_path, tested=mode, seconds=2) as running, pytest.raises(error, match=text):
        running.get(TESTED).generate([1], 1)


@pytest.mark.parametrize(("mode", "text"), [("busy-once", "t1"), ("line-separator", "a\u2028b\x85c")])
def test_answers_that_are_not_bad(tmp_path, mode, text):
    with servers(tmp_path, tested=mode) as running:
        assert running.get(TESTED).generate([1], 1).text == text


@pytest.mark.parametrize("prompt", [[7] * 262_144, "7 a " * 262_144], ids=["token-ids", "text"])
def test_limit_of_a_request_grows_with_its_prompt(tmp_path, prompt):
    with servers(tmp_path, tested="slow-prefill", seconds=2) as running:
        assert running.get(TESTED).generate(prompt, 1).tokens == [7]
        with pytest.raises(Violation, match="no answer within 2 s"):
            running.get(TESTED).generate([7], 1)


def test_server_that_dies_after_a_right_answer_is_a_failure_before_it_boots_again(tmp_path):
    with servers(tmp_path, tested="dies-after") as running:
        assert running.get(TESTED).generate([1], 1).tokens == [1]
        with pytest.raises(Violation, match="after its last answer"):
            running.get(TESTED)
        assert running.get(TESTED).generate([2], 1).tokens == [2]
        with pytest.raises(Violation, match="after its last answer"):
            running.assert_alive(TESTED)


def test_server_is_stopped_and_cleaned_up_when_memory_runs_low(tmp_path):
    command = Command(["sleep", "600"], cleanup=["touch", str(tmp_path / "cleaned")], spare_bytes=2**60)
    process = ServerProcess(command, tmp_path / "a.log")

    wait_until(lambda: not process.alive)

    assert (tmp_path / "cleaned").exists()
    with pytest.raises(HarnessError, match="memory ran low"):
        process.root_cause()


def test_the_tree_ends_when_the_suite_is_killed_outright(tmp_path):
    program = f"""
import pathlib, sys
from tqconf.servers.ports import reserve_port
from tqconf.servers.process import Command, ServerProcess
command = [sys.executable, {SCRIPT!r}, str(reserve_port()), "stubborn"]
server = ServerProcess(Command(command), pathlib.Path({str(tmp_path)!r}, "a.log"))
input()
"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE) as suite:
        wait_until(lambda: started(tmp_path))
        suite.kill()
    wait_until(lambda: not survivors(tmp_path))
