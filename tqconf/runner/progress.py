"""Show how far a run in another process has come, from what `pytest -v` prints."""

import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread

VERBOSE = ["-v", "-o", "console_output_style=count"]
SECONDS_BETWEEN_LINES = 10


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _relay(pipe: int, title: str) -> None:
    last = time.monotonic()
    with open(pipe, encoding="utf-8", errors="replace") as lines:
        for line in lines:
            if re.match(r"ERROR: |tqconf: .*(starting server|is booting|is ready|room for)", line):
                say(line.rstrip())
            elif (done := re.search(r"\[ *(\d+)/(\d+)\]", line)) and time.monotonic() > last + SECONDS_BETWEEN_LINES:
                last = time.monotonic()
                say(f"{title}: {done[1]} of {done[2]} cases")


@contextmanager
def progress(title: str) -> Iterator[int]:
    """Yield a file descriptor for the output of a run that has the options `VERBOSE`."""
    say(f"{title} ...")
    read_end, write_end = os.pipe()
    relay = Thread(target=_relay, args=(read_end, title), daemon=True)
    relay.start()
    try:
        yield write_end
    finally:
        os.close(write_end)
        relay.join(timeout=1)
