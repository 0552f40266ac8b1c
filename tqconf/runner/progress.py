"""Pass on the lines that tell how far a run in another process has come."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _relay(pipe: int, title: str) -> None:
    with open(pipe, encoding="utf-8", errors="replace") as lines:
        for line in lines:
            if re.match(r"ERROR: |tqconf: .*(starting server|is booting|is ready|room for)", line):
                say(line.rstrip())
            elif done := re.match(r"tqconf: (\d+ of \d+ cases)(?:, \d+ failed)?(.*)", line):
                say(f"{title}: {done[1]}{done[2]}")


@contextmanager
def progress(title: str) -> Iterator[int]:
    """Yield a file descriptor for the output of a run."""
    say(f"{title} ...")
    read_end, write_end = os.pipe()
    relay = Thread(target=_relay, args=(read_end, title), daemon=True)
    relay.start()
    try:
        yield write_end
    finally:
        os.close(write_end)
        relay.join(timeout=1)
