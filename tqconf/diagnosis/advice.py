"""Fit what is said of a fault to the log that shows it, by the table in `fixtures/advice.yaml`."""

import re
from collections.abc import Mapping
from dataclasses import replace

from tqconf.spec.catalog import Fault, load_fixture

_BETWEEN_SENTENCES = re.compile(r"(?<=\.)( )")
_BETWEEN_STEPS = re.compile(r"(; |, or )")
_RELEASE_WITH_THE_FIX = re.compile(r"vLLM (\d+)\.(\d+)\.(\d+) (?:or later|has it)")
_FIGURE = "the figure in this line"


def is_ruled_out(fault: Fault, conditions: Mapping[str, bool]) -> bool:
    return any(conditions.get(name) is False for name in fault.only_with)


def fitted(fault: Fault, line: str, conditions: Mapping[str, bool], version: tuple[int, ...] | None) -> Fault:
    """Return the fault with the figure from its line, and without the advice that the log's settings rule out."""

    def applies(text: str) -> bool:
        if version and (fixed := _RELEASE_WITH_THE_FIX.search(text)) and version >= tuple(map(int, fixed.groups())):
            return False
        return not any(
            conditions.get(name) is unwanted
            for pattern, needs in load_fixture("advice").items()
            if re.search(pattern, text)
            for key, unwanted in (("only_with", False), ("not_with", True))
            for name in needs.get(key, ())
        )

    def kept(text: str, between: re.Pattern[str]) -> str:
        parts = ["", *between.split(text)]
        pairs = [(joint, part) for joint, part in zip(parts[::2], parts[1::2], strict=True) if applies(part)]
        return "".join(joint + part if index else part for index, (joint, part) in enumerate(pairs))

    workaround = kept(fault.workaround, _BETWEEN_STEPS) or "none is known for these settings"
    if fault.figure and (figure := re.search(fault.figure, line)):
        workaround = workaround.replace(_FIGURE, figure[1])
    return replace(
        fault,
        summary=kept(fault.summary, _BETWEEN_SENTENCES),
        workaround=workaround,
        link=fault.link if applies(fault.link) else "",
        case=fault.case if fault.case and applies(fault.case) else None,
    )
