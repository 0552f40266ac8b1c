"""Fit the parts of a page into a limited size, by showing only the first items of each."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any


def size(text: str) -> int:
    """Return the bytes that a text takes on a page, with the blank line after it."""
    return len(text.encode(errors="backslashreplace")) + 2 if text else 0


@dataclass
class Part:
    """A list on a page. `frame` turns any number of its first items into complete text."""

    noun: str  # for the items, in the plural
    items: list[Any]
    frame: Callable[[list[Any]], str]
    kept: int = 0
    text: str = ""


@dataclass
class Page:
    room: int  # in bytes

    def fill(self, parts: Iterable[Part], most: int | None = None) -> None:
        """Give each part in turn as many more items as there is room for, up to `most` in all."""
        for part in parts:
            self._grow(part, len(part.items[:most]))

    def _grow(self, part: Part, most: int) -> None:
        room = self.room + size(part.text)
        counts = range(part.kept + 1, most + 1)
        if more := bisect_right(counts, room, key=lambda count: size(part.frame(part.items[:count]))):
            part.kept += more
            part.text = part.frame(part.items[: part.kept])
            self.room = room - size(part.text)


def left_out(parts: Iterable[Part]) -> Counter[str]:
    """Count the items that found no room, by their noun."""
    counts: Counter[str] = Counter()
    for part in parts:
        counts[part.noun] += len(part.items) - part.kept
    return +counts
