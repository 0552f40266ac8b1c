"""Run a command, and end its whole process tree once it exits, standard input closes or memory runs low.

The suite holds the other end of that pipe, so the tree ends even if the suite is killed outright.
Usage: python guard.py SPARE_BYTES CLEANUP_AS_JSON COMMAND...
"""

import contextlib
import ctypes
import json
import select
import signal
import subprocess
import sys

import psutil

PR_SET_CHILD_SUBREAPER = 36
GRACE_SECONDS = 5
LOW_MEMORY = "the server was stopped because the machine's available memory ran low"
NOT_RUN = "the server's command could not be run"
NOT_RUN_STATUSES = (125, 126, 127)  # of docker, podman, env and shells: it failed itself, may not run, or is not found


def _end_descendants() -> None:
    for how in (signal.SIGTERM, signal.SIGKILL, signal.SIGKILL):  # the last round gets what was forked meanwhile
        tree = psutil.Process().children(recursive=True)
        for process in tree:
            with contextlib.suppress(psutil.Error):
                process.send_signal(how)
        psutil.wait_procs(tree, timeout=GRACE_SECONDS)


def _clean_up(cleanup: list[str]) -> None:
    if cleanup:
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(cleanup, capture_output=True, timeout=60)


def _say_how_it_ended(status: int) -> None:
    number = -status if status < 0 else status - 128  # a shell or a container's client reports a signal so
    if status in NOT_RUN_STATUSES:
        print(f"tqconf: error: {NOT_RUN} (status {status})", flush=True)
    elif number in set(signal.Signals):
        print(f"tqconf: error: the server was ended by {signal.Signals(number).name}", flush=True)


def main(spare_bytes: int, cleanup: list[str], command: list[str]) -> int:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans stay in the tree, as our children
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        try:
            server = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        except OSError as error:
            print(f"{error}\ntqconf: error: {NOT_RUN}", flush=True)
            return 1
        while server.poll() is None and not select.select([sys.stdin], [], [], 0.2)[0]:
            if spare_bytes and psutil.virtual_memory().available < spare_bytes:
                print(f"tqconf: error: {LOW_MEMORY}", flush=True)  # before the server stops answering
                return 1
        _say_how_it_ended(server.returncode or 0)
        return 1 if server.returncode else 0
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _clean_up(cleanup)  # this ends a container's client too, which under sudo takes no signal of ours
        _end_descendants()
        _clean_up(cleanup)  # for what the command has made since


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), json.loads(sys.argv[2]), sys.argv[3:]))
