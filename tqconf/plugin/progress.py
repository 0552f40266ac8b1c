"""Show each fault as soon as it is known, and how far the run has come. Whole lines take the place of pytest's dots."""

import sys
import time
from collections import Counter
from collections.abc import Container, Generator, Mapping
from contextlib import nullcontext
from textwrap import shorten
from typing import Any

import pytest

from tqconf.plugin.state import Collected, Run
from tqconf.report.model import Result
from tqconf.report.summary import short
from tqconf.text.output import redacted

SECONDS_BETWEEN_LINES = 10
LEAST_KNOWN = 0.9  # of the waiting cases, for an estimate of the time that is left


def say(config: pytest.Config, line: str) -> None:
    """Show a line at once, while pytest captures what a case prints."""
    capture = config.pluginmanager.getplugin("capturemanager")
    start = "\n" if config.option.verbose > 0 else ""  # pytest has then begun a line with the running case's id
    with capture.global_and_fixture_disabled() if capture else nullcontext():
        print(f"{start}tqconf: {line}\n", end="", file=sys.stderr, flush=True)


def time_left(collected: Collected, done: Container[str], earlier: Mapping[str, float], processes: int) -> str | None:
    """Estimate it from what each case took in earlier runs. Cases differ too much for any other guess."""
    waiting = {case: earlier.get(case, 0) for case in collected.cases if case not in done}
    if not waiting or len(waiting.keys() & earlier.keys()) < LEAST_KNOWN * len(waiting):
        return None
    groups: Counter[str] = Counter()  # the cases of one group run one after another
    for case in waiting.keys() & collected.groups.keys():
        groups[collected.groups[case]] += round(waiting[case])
    seconds = max([sum(waiting.values()) / processes, *groups.values()])
    return f"about {seconds / 60:.0f} min left" if seconds >= 90 else f"about {seconds:.0f} s left"


class Progress:
    def __init__(self, config: pytest.Config, run: Run) -> None:
        self._config = config
        self._run = run
        self._cache: pytest.Cache | None = getattr(config, "cache", None)
        self._key = f"tqconf/seconds-{run.target.kind.engine}-{'gpu' if run.target.gpu else 'cpu'}"
        self._earlier: dict[str, float] = self._cache.get(self._key, {}) if self._cache else {}
        self._seconds: dict[str, float] = {}
        self._done: set[str] = set()
        self._failed: Counter[str] = Counter()  # by cause
        self._last_line = time.monotonic()

    def pytest_sessionstart(self) -> None:
        if terminal := self._config.pluginmanager.get_plugin("terminalreporter"):
            terminal.showfspath = False

    @pytest.hookimpl(wrapper=True)
    def pytest_report_teststatus(self) -> Generator[None, Any, Any]:
        category, letter, word = yield
        return (category, letter, word) if self._config.option.verbose > 0 else (category, "", "")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._seconds[report.nodeid] = self._seconds.get(report.nodeid, 0) + report.duration
        result = Result(**fields) if (fields := getattr(report, "tqconf_result", None)) else None
        if result and result.outcome == "failed" and report.failed:  # a failure that the baseline expects is no news
            self._failed[result.cause] += 1
            if self._failed[result.cause] == 1:
                message = shorten(redacted(result.message), 200)
                say(self._config, f"found {result.cause} in {short(result.id)}: {message}")
        if result:
            self._done.add(report.nodeid)
        if result and time.monotonic() > self._last_line + SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            collected, processes = self._run.collected, getattr(self._config.option, "numprocesses", None) or 1
            parts = [
                f"{len(self._done)} of {len(collected.cases)} cases",
                f"{self._failed.total()} failed" if self._failed else None,
                time_left(collected, self._done, self._earlier, processes),
            ]
            say(self._config, ", ".join(filter(None, parts)))

    def pytest_sessionfinish(self) -> None:
        if self._cache:
            self._cache.set(self._key, self._earlier | self._seconds)
