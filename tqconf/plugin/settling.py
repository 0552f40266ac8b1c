"""Skip the remaining cases of a deployment or of a variant once its answer is known, in every process of `-n`."""

import time
from pathlib import Path

import pytest

from tqconf.plugin.markers import requirement_of, server_of, variant_of
from tqconf.report.model import DOES_NOT_START, REFUSES_FLAGS, Result
from tqconf.servers.server_spec import GIVEN


class Settled:
    """The processes share this through a folder."""

    def __init__(self, folder: Path, *, by_any_served_failure: bool) -> None:
        self._folder = folder
        self._by_any_served_failure = by_any_served_failure  # as in a search, which needs no more than that

    def take_note_of(self, result: Result) -> None:
        if REFUSES_FLAGS in result.facts:
            (self._folder / f"{result.variant}.is-refused").touch()
        elif result.symptom == DOES_NOT_START:
            (self._folder / f"{result.variant}.does-not-start").touch()
        elif result.is_served and result.outcome == "failed" and self._by_any_served_failure:
            (self._folder / f"{result.variant}.is-wrong").touch()
        (self._folder / f"{result.variant}.{result.requirement}").touch()

    def _is_noted(self, variant: str | None, what: str) -> bool:
        return (self._folder / f"{variant}.{what}").exists()

    def wait_for_the_plan(self, item: pytest.Item, seconds: float) -> None:
        """Skip a served case if its deployment does not start. Another process may be finding that out."""
        name, end = variant_of(item), time.monotonic() + seconds
        for other in item.session.items:
            if other.get_closest_marker("starts_a_deployment") and variant_of(other) == name:
                while not self._is_noted(name, requirement_of(other)) and time.monotonic() < end:
                    time.sleep(0.1)
        self.skip_if_settled(item)

    def skip_if_settled(self, item: pytest.Item) -> None:
        name = variant_of(item) or GIVEN
        needs_start = not item.get_closest_marker("needs_no_start")
        if self._is_noted(name, "is-refused") or (needs_start and self._is_noted(name, "does-not-start")):
            pytest.skip("the server does not start")
        if self._is_noted(name, "is-wrong") and server_of(item):
            pytest.skip("an earlier case has shown this server to be wrong")
