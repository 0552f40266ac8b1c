import os
import re
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from tqconf.outcomes import HarnessError, Violation
from tqconf.serving import client, pool
from tqconf.serving.pool import Launcher, ServerPool
from tqconf.serving.process import free_port
from tqconf.serving.settings import ServerSettings

SCRIPT = str(Path(__file__).with_name("scripted_server.py"))
TESTED, CONTROL = ServerSettings("4bit_nc"), ServerSettings(None)


def servers(logs, tested="good", control="good", wanted=(), capacity=2, progress=lambda line: None):
    def command(settings, port):
        return [sys.executable, SCRIPT, str(port), tested if settings.preset else control]

    return closing(ServerPool(Launcher(command, os.environ, capacity, boot_ahead=True), wanted, logs, progress))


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
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{free_port()}")
    lines = []
    with servers(tmp_path, tested="stubborn", wanted=[TESTED, CONTROL], progress=lines.append) as running:
        assert running.get(TESTED).complete([7, 8, 9], 2) == [7, 8]
        assert [line.split()[0] for line in lines] == ["starting", "starting", "4bit_nc", "unquantized"]
        assert running.get(CONTROL).draft_counts() == (9, 4)
    assert len(started(tmp_path)) == 4
    assert survivors(tmp_path) == []


def test_the_least_recently_used_server_makes_room(tmp_path):
    with servers(tmp_path) as running:
        tested, control = running.get(TESTED), running.get(CONTROL)
        running.get(TESTED)
        running.get(ServerSettings("k8v4"))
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
        pytest.raises(HarnessError, match="even without TurboQuant"),
    ):
        running.get(TESTED)


def test_boot_has_a_deadline_and_shows_progress(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "BOOT_SECONDS", 3)
    monkeypatch.setattr(pool, "PROGRESS_SECONDS", 1)
    lines = []
    slow = servers(tmp_path, tested="never-ready", progress=lines.append)
    with slow as running, pytest.raises(Violation, match="not ready after 3 s"):
        running.get(TESTED)
    assert any("is booting" in line for line in lines)
    assert survivors(tmp_path) == []


def test_crash_is_a_failure_with_its_cause_and_the_next_case_gets_a_new_server(tmp_path):
    with servers(tmp_path) as running:
        with pytest.raises(Violation, match="AssertionError: Workspace is locked"):
            running.get(TESTED).complete([666], 1)
        assert running.get(TESTED).complete([5], 1) == [5]
    assert survivors(tmp_path) == []


@pytest.mark.parametrize(
    ("mode", "error", "text"),
    [
        ("500", Violation, "HTTP 500"),
        ("hang", Violation, "no answer within"),
        ("400", HarnessError, "HTTP 400"),
        ("garbled", HarnessError, "no token ids"),
    ],
)
def test_bad_answers(tmp_path, monkeypatch, mode, error, text):
    monkeypatch.setattr(client, "REQUEST_SECONDS", 2)
    with servers(tmp_path, tested=mode) as running, pytest.raises(error, match=text):
        running.get(TESTED).complete([1], 1)


def test_missing_metric_is_an_error(tmp_path):
    with servers(tmp_path, tested="garbled") as running, pytest.raises(HarnessError, match="no metric"):
        running.get(TESTED).draft_counts()


def test_the_tree_ends_when_the_suite_is_killed_outright(tmp_path):
    program = f"""
import os, pathlib, sys
from tqconf.serving.process import ServerProcess, free_port
command = [sys.executable, {SCRIPT!r}, str(free_port()), "stubborn"]
server = ServerProcess(command, os.environ, pathlib.Path({str(tmp_path)!r}, "a.log"))
input()
"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE) as suite:
        wait_until(lambda: started(tmp_path))
        suite.kill()
    wait_until(lambda: not survivors(tmp_path))
