"""Run a command, and end its whole process tree once it exits or standard input closes.

The suite holds the other end of that pipe, so the tree ends even if the suite is killed outright.
Usage: python -m tqconf.serving.guard COMMAND...
"""

import contextlib
import ctypes
import select
import signal
import subprocess
import sys

import psutil

PR_SET_CHILD_SUBREAPER = 36
GRACE_SECONDS = 5


def _end_descendants() -> None:
    for how in (signal.SIGTERM, signal.SIGKILL, signal.SIGKILL):  # the last round gets what was forked meanwhile
        tree = psutil.Process().children(recursive=True)
        for process in tree:
            with contextlib.suppress(psutil.Error):
                process.send_signal(how)
        psutil.wait_procs(tree, timeout=GRACE_SECONDS)


def main(command: list[str]) -> int:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans stay in the tree, as our children
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        while server.poll() is None and not select.select([sys.stdin], [], [], 0.2)[0]:
            pass
        return server.returncode or 0
    finally:
        _end_descendants()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
