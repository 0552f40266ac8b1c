"""Which cases a run holds, and what they are called."""

from collections.abc import Generator
from dataclasses import asdict
from typing import Any

import pytest

from tqconf.plugin.state import Run, needs_of, requirement_of, setup_of
from tqconf.selection import ARCHITECTURES
from tqconf.subjects import cannot_run, own_presets


def _spell(value: object) -> str:
    if isinstance(value, (list, tuple)):
        return "+".join(map(_spell, value))
    return str(value).removeprefix("torch.").lower()


def _without_presets(mark: pytest.Mark) -> list[pytest.Mark]:
    """A case's table without that column. Rows that differed only there become one."""
    names = mark.args[0] if mark.name == "parametrize" else ()
    names = [names] if isinstance(names, str) else names
    if "preset" not in names:
        return [mark]
    if len(names) == 1:
        return []
    column, rows = names.index("preset"), {}
    for row in mark.args[1]:
        values = list(getattr(row, "values", row))
        del values[column]
        rows[repr(values)] = pytest.param(*values, marks=getattr(row, "marks", ()))
    return [pytest.mark.parametrize([name for name in names if name != "preset"], list(rows.values())).mark]


class Collector:
    def __init__(self, run: Run) -> None:
        self._run = run

    def pytest_make_parametrize_id(self, val: object, argname: str) -> str:
        return f"{argname}={_spell(val)}"

    @pytest.hookimpl(tryfirst=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        """A kernel case runs with a subject's own presets, if it has any, in place of vLLM's.

        A served case runs on each server that suits it. If none does, one stands in, to be listed as left out.
        """
        case, needs = metafunc.definition, needs_of(metafunc.definition)
        if "kernels" in needs and "vllm-slots" not in needs and (presets := own_presets(self._run.target)):
            case.own_markers[:] = [kept for mark in case.own_markers for kept in _without_presets(mark)]
            metafunc.parametrize("preset", presets)
        if "served" in metafunc.fixturenames:
            setups = self._run.setups
            suited = [setup for setup in setups if not any(map(setup.cannot_meet, needs))] or setups[:1]
            values = [pytest.param(s, id=f"server={s.name}", marks=[pytest.mark.slow] * s.slow) for s in suited]
            metafunc.parametrize("served", values, indirect=True)

    def _why_not(self, item: pytest.Item) -> str | None:
        setup, needs = setup_of(item), needs_of(item)
        reasons = [cannot_run(self._run.target, need) for need in needs]
        return next(filter(None, [*reasons, *(setup.cannot_meet(need) for need in needs if setup)]), None)

    def _place(self, item: pytest.Item) -> int:
        """Each server's cases go together."""
        return self._run.setups.index(setup) if (setup := setup_of(item)) else len(self._run.setups)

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
        findings.not_selected = [item.nodeid for item in collected if item not in kept or not wanted(item)]
        items.sort(key=self._place)
        for item in filter(wanted, items):
            if reason := self._why_not(item):
                findings.left_out[item.nodeid] = reason
            else:
                findings.cases[item.nodeid] = requirement_of(item)
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid not in findings.cases])
        items[:] = [item for item in items if item.nodeid in findings.cases]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        output: dict[str, Any] | None = getattr(session.config, "workeroutput", None)
        if output is not None:
            output["tqconf"] = asdict(self._run.findings)
