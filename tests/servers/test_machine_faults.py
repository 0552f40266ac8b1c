"""A server that fails for the machine's sake is an error, with or without a control."""

import resource
from dataclasses import replace

import pytest

from tests.canaries.test_cache import files_of_at_most
from tests.servers.test_booting import HANG, boots, servers
from tests.servers.test_pool import TESTED
from tests.support import ROOT, tqconf
from tqconf.outcomes.errors import HarnessError, Violation
from tqconf.servers import booting, pool
from tqconf.servers.booting import TimeLimits
from tqconf.servers.pool import DoesNotBoot
from tqconf.servers.ports import reserve_port
from tqconf.servers.process import Command, ServerProcess

PATIENT = TimeLimits(30)
VARIANT = replace(TESTED, control=None, explains_failures=False)  # as `check` and `isolate` have them
OLD_DRIVER = ROOT / "tests" / "logs" / "reported" / "old-driver.log"
NO_DAEMON = "Cannot connect to the Docker daemon at unix:///nowhere.sock. Is the docker daemon running?"
BOOTS = {
    "old-driver": (f"cat {OLD_DRIVER}; exit 1", "driver is too old.*update the driver"),
    "no-daemon": (f"echo '{NO_DAEMON}'; exit 1", "nowhere.sock"),
    "no-image": ("echo 'docker: Error response from daemon: manifest unknown.'; echo See help; exit 125", "manifest"),
    "podman": ("echo 'Error: short-name did not resolve'; exit 125", "did not resolve"),
    "no-program": ("no-such-program; exit", "no-such-program: (command )?not found"),
    "sudo": ("echo 'sudo: a password is required'; exit 1", "a password is required"),
    "container-killed": ("exit 137", "was killed"),
    "ended-from-outside": ("kill $$", "SIGTERM from outside"),
    "file-size-limit": ("ulimit -f 1; exec head -c 9999 /dev/zero > big", "ulimit -f"),
}


@pytest.mark.parametrize("spec", [TESTED, VARIANT], ids=["with-a-control", "variant"])
@pytest.mark.parametrize(("script", "words"), BOOTS.values(), ids=BOOTS)
def test_boot_that_the_machine_ends_is_an_error_and_nothing_more_boots(tmp_path, spec, script, words):
    with servers(tmp_path, script, limits=PATIENT) as running:
        for _ in range(2):
            with pytest.raises(DoesNotBoot, match=words):
                running.get(spec)

    assert boots(tmp_path) == ["4bit_nc"]


@pytest.mark.parametrize(
    "script",
    [
        "echo 'RuntimeError: CUDA error: no kernel image is available for execution on the device'; exit 1",
        "echo 'WARNING 05-06 10:00:00 [a.py:9] optional: Python.h: No such file or directory'; exit 139",
        "echo 'llama-server: symbol lookup error: undefined symbol: quantize_row_turbo3'; exit 127",
    ],
    ids=["no-kernel", "segfault-after-a-warning", "missing-symbol"],
)
def test_boot_that_the_build_ends_is_still_a_failure(tmp_path, script):
    with servers(tmp_path, script, limits=PATIENT) as running, pytest.raises(Violation, match="does not boot"):
        running.get(VARIANT)


def test_old_driver_that_shows_at_the_first_request_is_an_error(tmp_path):
    with servers(tmp_path, f"cat {OLD_DRIVER}", limits=PATIENT) as running:
        with pytest.raises(HarnessError, match="driver is too old"):
            running.get(TESTED).generate([666], 1)
        with pytest.raises(DoesNotBoot, match="driver is too old"):
            running.get(TESTED)


def test_log_that_cannot_be_written_is_no_crash_of_the_server(tmp_path):
    with (
        files_of_at_most(3072),
        servers(tmp_path, "seq 2000; sleep 0.2", limits=PATIENT) as running,
        pytest.raises(DoesNotBoot, match=r"cannot write the server's log .*: File too large"),
    ):
        running.get(VARIANT)


def test_program_that_cannot_be_executed_is_an_error(tmp_path):
    (program := tmp_path / "llama-server").write_bytes(b"\x7fELF for another CPU")
    program.chmod(0o755)

    with pytest.raises(HarnessError, match="Exec format error"):
        ServerProcess(Command([str(program)]), tmp_path / "a.log").root_cause()


def test_lack_of_file_descriptors_is_not_taken_for_a_lack_of_ports():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        with pytest.raises(HarnessError, match="Too many open files"):
            reserve_port()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(
    "line",
    [
        "INFO 12-25 10:35:47 [entry.py:139] Starting vLLM server on http://127.0.0.1:{}",
        'INFO [server/src/lib.rs:583] OpenAI server is ready to accept requests bind_address="127.0.0.1:{}"',
        "0.00.107.455 I srv          main: server is listening on http://127.0.0.1:{}",
    ],
    ids=["vllm", "rust-frontend", "llama"],
)
def test_server_that_listens_on_another_loopback_is_given_up_at_once(tmp_path, monkeypatch, line):
    """As on Docker Desktop, whose `--network host` is that of a virtual machine."""
    port = reserve_port()
    monkeypatch.setattr(pool, "reserve_port", lambda: port)
    monkeypatch.setattr(booting, "UNREACHABLE_SECONDS", 0.3, raising=False)

    with (
        servers(tmp_path, f"echo '{line.format(port)}'; {HANG}", limits=TimeLimits(0.5)) as running,
        pytest.raises(DoesNotBoot, match="Enable host networking"),
    ):
        running.get(VARIANT)


def test_isolate_without_a_daemon_says_so_and_calls_nothing_wrong(tmp_path, monkeypatch):
    (tmp_path / "docker").write_text(f"#!/bin/sh\necho '{NO_DAEMON}' >&2\nexit 125\n")
    (tmp_path / "docker").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    (tmp_path / "run.sh").write_text("docker run llama.cpp:server -m dense-canary -ctk q4_0 -ctv q4_0 -fa on")

    done = tqconf("isolate", tmp_path / "run.sh", "--logs", tmp_path, "--device", "cpu")

    assert (done.returncode, "WRONG" in done.stdout) == (3, False)
    assert NO_DAEMON in done.stderr.splitlines()[-1]
