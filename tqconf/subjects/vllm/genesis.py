"""Read what Genesis did to each of its patches. It tells that only to its log."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from typing import NamedTuple

NOT_SWITCHED_ON = "not switched on"

_STATUSES = {
    "applied": "applied",
    "skipped": "skipped",
    "DRIFT skipped": "skipped",
    "FAILED": "failed",
    "EXCEPTION in": "failed",
}
_PATCH_LINE = re.compile(rf"\[Genesis[\w -]*\] ({'|'.join(_STATUSES)}):? (.+?)(?: — (.*))?", re.DOTALL)
_COMMUNITY_PATCH_LINE = re.compile(r"\[Genesis plugin\] (APPLIED|SKIPPED|FAILED) (\S+) — (.*)", re.DOTALL)
_OFF_BY_DEFAULT = re.compile(r"opt-in|default OFF|disabled \(set", re.IGNORECASE)
_GAVE_UP = re.compile(r"\[Genesis plugin\] (.*(?:not importable — skipping|register\(\) failed).*)", re.DOTALL)


class Patch(NamedTuple):
    name: str  # its id, such as P67
    status: str  # "applied", "skipped" or "failed"
    reason: str


@contextmanager
def recorded_log() -> Iterator[list[logging.LogRecord]]:
    """Collect what Genesis logs in this block."""
    logger = logging.getLogger("genesis")
    handler = BufferingHandler(capacity=10**6)
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _patch(title: str, status: str, reason: str) -> Patch:
    name = title.partition(" ")[0]
    if status != "skipped":
        return Patch(name, status, reason)
    if all("already applied" in part for part in reason.split(" | ")):  # by an earlier start, so it is in force
        return Patch(name, "applied", reason)
    switches = re.findall(r"(?:GENESIS|SNDR)_ENABLE_\w+", reason)
    if _OFF_BY_DEFAULT.search(reason) and switches and not any(switch in os.environ for switch in switches):
        return Patch(name, status, NOT_SWITCHED_ON)
    return Patch(name, status, reason)


def patches(log: list[logging.LogRecord]) -> list[Patch]:
    """Return each patch that the log tells of."""
    found = []
    for record in log:
        if record.msg == "Genesis %s" and isinstance(record.args, tuple) and hasattr(record.args[0], "results"):
            # The summary's argument holds all patches so far, even those that got no line of their own.
            found = [_patch(result.name, result.status, result.reason) for result in record.args[0].results]
        elif line := _PATCH_LINE.fullmatch(record.getMessage()):
            reason = repr(record.exc_info[1]) if record.exc_info else line[3]
            found.append(_patch(line[2], _STATUSES[line[1]], reason or ""))
        elif line := _COMMUNITY_PATCH_LINE.fullmatch(record.getMessage()):
            found.append(_patch(line[2], line[1].lower(), line[3]))
    return found


def why_it_gave_up(log: list[logging.LogRecord]) -> str | None:
    """Return the error that ended Genesis's plugin early, which it catches so that the server starts."""
    return next((line[1] for record in log if (line := _GAVE_UP.match(record.getMessage()))), None)
