"""Which cases a run holds, and what they are called."""

from collections.abc import Generator
from dataclasses import asdict
from typing import Any

import pytest

from tqconf.plugin.state import Run, requirement_of
from tqconf.selection import ARCHITECTURES
from tqconf.subjects import cannot_run


def _spell(value: object) -> str:
    if isinstance(value, (list, tuple)):
        return "+".join(map(_spell, value))
    return str(value).removeprefix("torch.").lower()


def _needs(item: pytest.Item) -> list[str]:
    gpu = ["gpu"] if item.get_closest_marker("gpu") else []
    return [item.path.parent.name, *(marker.args[0] for marker in item.iter_markers("needs")), *gpu]


class Collector:
    def __init__(self, run: Run) -> None:
        self._run = run

    def pytest_make_parametrize_id(self, val: object, argname: str) -> str:
        return f"{argname}={_spell(val)}"

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """A case's folder is its layer. Every case gates every architecture; the target decides how it runs."""
        for marker in (item.path.parent.name, *ARCHITECTURES):
            item.add_marker(marker)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        collected = list(items)
        yield  # -m, -k and --deselect
        findings = self._run.findings
        named = [arg.partition("::")[2] for arg in config.args]

        def wanted(item: pytest.Item) -> bool:
            asked = self._run.selection.slow or item.name in named or item.name.partition("[")[0] in named
            return asked or not item.get_closest_marker("slow")

        kept = set(items)
        findings.deselected = sum(wanted(item) and item not in kept for item in collected)
        for item in filter(wanted, items):
            if reason := next(filter(None, (cannot_run(self._run.target, need) for need in _needs(item))), None):
                findings.left_out[item.nodeid] = reason
            else:
                findings.cases[item.nodeid] = requirement_of(item)
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid not in findings.cases])
        items[:] = [item for item in items if item.nodeid in findings.cases]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        output: dict[str, Any] | None = getattr(session.config, "workeroutput", None)
        if output is not None:
            output["tqconf"] = asdict(self._run.findings)
