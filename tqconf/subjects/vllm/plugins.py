"""Let vLLM load its plugins in this process, and record what became of them and of their patches."""

import os
import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any
from unittest import mock

from tqconf.outcomes.errors import HarnessError, describe
from tqconf.subjects.vllm import genesis
from tqconf.text.redaction import redact

BACKEND = "tqconf_backend"  # the suite's own plugin
GENERAL = "vllm.general_plugins"
PLATFORM = "vllm.platform_plugins"
_HARMLESS_PACKAGES = {"vllm.plugins", "reference_backend"}  # they write no files and read no flags


def _listing(reasons: Iterable[tuple[str, str]], width: int) -> str:
    """Join names and their reasons with "; ". Each reason is cut to `width`, and loses its own semicolons."""
    entries = []
    for name, reason in reasons:
        short = textwrap.shorten(redact(reason).replace(";", ","), width, placeholder=" ...")
        entries.append(f"{name}: {short or 'no reason given'}")
    return "; ".join(entries)


@dataclass
class PluginReport:
    """What became of the plugins."""

    loaded: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)  # the reason for each plugin
    patches: list[genesis.Patch] = field(default_factory=list)
    fatal: str | None = None  # the failed plugin that stops a server. vLLM goes on without the others.

    def stop(self, name: str, reason: str) -> None:
        self.failed[name] = f"stops the server with {reason}"
        self.fatal = name

    def add_failures_of(self, other: "PluginReport") -> None:
        self.failed = other.failed | self.failed
        self.patches += [patch for patch in other.patches if patch.status == "failed" and patch not in self.patches]

    def check_server_starts(self) -> None:
        """Raise HarnessError if a plugin stops the server, since what is left of the build is never served."""
        if self.fatal:
            raise HarnessError(f"the plugin {self.fatal} {self.failed[self.fatal]}")

    def _with_status(self, status: str) -> list[tuple[str, str]]:
        return [(patch.name, patch.reason) for patch in self.patches if patch.status == status]

    def describe(self) -> dict[str, str]:
        # Most patches are skipped because nobody switched them on. The others are what a reader looks for.
        skipped = sorted(self._with_status("skipped"), key=lambda patch: patch[1] == genesis.NOT_SWITCHED_ON)
        facts = {
            "plugins": ", ".join(sorted(self.loaded)) or "none",
            "foreign plugins": ", ".join(foreign_plugins()),
            "patches": ", ".join(name for name, _ in self._with_status("applied")),
            "failed plugins": _listing(self.failed.items(), width=700),
            "failed patches": _listing(self._with_status("failed"), width=200),
            "skipped patches": _listing(skipped, width=100),
        }
        return {key: text for key, text in facts.items() if text}


def foreign_plugins() -> list[str]:
    """Return the installed plugins that are neither vLLM's nor the suite's. Nothing is imported."""
    return sorted(
        entry.name
        for group in (GENERAL, PLATFORM)
        for entry in metadata.entry_points(group=group)
        if not any(f"{entry.module}.".startswith(f"{package}.") for package in _HARMLESS_PACKAGES)
    )


@contextmanager
def watching(report: PluginReport) -> Iterator[None]:
    """Record each plugin that vLLM imports or calls in this block. vLLM itself only logs a failed import."""
    load = metadata.EntryPoint.load

    def watched_call(name: str, function: Callable[[], object]) -> None:
        try:
            function()
        except (Exception, SystemExit) as error:
            report.stop(name, describe(error))
            raise
        report.loaded.append(name)

    def watched_load(entry: metadata.EntryPoint) -> Any:
        if entry.group not in (GENERAL, PLATFORM):
            return load(entry)
        try:
            function = load(entry)
        except Exception as error:
            report.failed[entry.name] = f"cannot be imported, {describe(error)}"
            raise
        except SystemExit as error:
            report.stop(entry.name, describe(error))
            raise
        return (lambda: watched_call(entry.name, function)) if entry.group == GENERAL else function

    with mock.patch.object(metadata.EntryPoint, "load", watched_load), genesis.recorded_log() as log:
        try:
            yield
        except (Exception, SystemExit):
            if not report.fatal:
                raise
    report.patches += genesis.patches(log)
    if os.environ.get("TQCONF_BACKEND") == "1" and BACKEND not in [*report.loaded, *report.failed]:
        report.failed[BACKEND] = "TQCONF_BACKEND asks for it, but the suite is not installed, or VLLM_PLUGINS omits it"
    if reason := genesis.why_it_gave_up(log):
        report.failed["Genesis"] = reason
