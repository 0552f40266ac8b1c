"""Decide which cases a run holds, and what they are called."""

import gc
from collections.abc import Generator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

from reference_kernels.formats import PRESETS
from tqconf.plugin.case_folders import CASE_FOLDERS, id_of, is_own, module_of
from tqconf.plugin.markers import needs_of, parameters_of, presets_of, requirement_of, server_of
from tqconf.plugin.ordering import groups_of, place_of, shows_a_known_fault
from tqconf.plugin.state import Collected, Run
from tqconf.report.model import SAVED_SUFFIX, is_under, layer_of
from tqconf.servers.server_spec import ServerSpec
from tqconf.spec.architectures import TARGETS
from tqconf.spec.catalog import requirements
from tqconf.spec.deployment import Deployment
from tqconf.spec.needs import OF_THE_SUBJECT, MinContext, Need, unmet
from tqconf.subjects import load_subject, needs_met_by, own_presets
from tqconf.text.bad_input import BadInput
from tqconf.traffic.schedule import SavedFailure


def _spell(value: object) -> str:
    if isinstance(value, (list, tuple)):
        return "+".join(map(_spell, value))
    return str(value).removeprefix("torch.").lower()


def _without_presets(names: Sequence[str], rows: list[Any]) -> tuple[list[str], list[Any]]:
    """Return a table's other columns. Rows that differed only in their preset become one."""
    kept = [column for column, name in enumerate(names) if name != "preset"]
    shortened = {}
    for row in rows:
        values = [getattr(row, "values", row)[column] for column in kept]
        shortened[repr(values)] = pytest.param(*values, marks=getattr(row, "marks", ()))
    return [names[column] for column in kept], list(shortened.values())


def _server_of_saved_failure(file: Path, servers: list[ServerSpec]) -> list[ServerSpec]:
    """Return the server on which a saved failure of traffic was found, if the run has it."""
    if not file.name.endswith(SAVED_SUFFIX):
        return []
    try:
        name = SavedFailure.read(file).parameter("server")
    except BadInput as error:
        raise pytest.Collector.CollectError(str(error)) from None
    return [server for server in servers if server.name == name]


class Collector:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._made: dict[str, pytest.Item] = {}  # every case that pytest made, whatever dropped it later

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        """Keep Python's garbage collector off what is imported here. Searching torch and vLLM takes it seconds."""
        gc.disable()
        try:
            return (yield)
        finally:
            gc.freeze()
            gc.enable()

    def pytest_pycollect_makemodule(self, module_path: Path, parent: pytest.Collector) -> pytest.Module:
        return module_of(module_path, parent)

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> pytest.Module | None:
        return module_of(file_path, parent) if file_path.name.endswith(SAVED_SUFFIX) else None

    def pytest_make_parametrize_id(self, val: object, argname: str) -> str:
        return f"{argname}={_spell(val)}"

    def _listed_by_subject(self, listing: str) -> tuple[str, ...]:
        target = self._run.target
        return getattr(load_subject(target), listing, ()) if own_presets(target) else ()

    @pytest.hookimpl(tryfirst=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        """Give a kernel case its presets, and a served case each server that suits it."""
        needs = needs_of(metafunc.definition)
        table = metafunc.definition.get_closest_marker("by_preset")
        if "deployment" in metafunc.fixturenames:
            metafunc.parametrize("deployment", self._run.deployments, ids=lambda one: f"deployment={one.name}")
        elif each := metafunc.definition.get_closest_marker("for_each"):
            metafunc.parametrize("preset", self._listed_by_subject(*each.args))
        elif Need.KERNELS in needs and Need.VLLM_SLOTS not in needs and (presets := own_presets(self._run.target)):
            metafunc.parametrize("preset", presets)
            if table and table.args[0] != "preset":
                metafunc.parametrize(*_without_presets(*table.args))
        elif table:
            metafunc.parametrize(*table.args)
        if "served" in metafunc.fixturenames:
            servers = [s for s in self._run.servers if s.only_for in (None, *needs)]
            its_own = _server_of_saved_failure(metafunc.definition.path, self._run.servers)
            servers = its_own or servers
            suited = [s for s in servers if not unmet(needs, {*OF_THE_SUBJECT, *s.meets}, s.settings.context)]
            slow = () if its_own else pytest.mark.slow
            params = [
                pytest.param(spec, id=f"server={spec.name}", marks=slow if spec.slow else ())
                for spec in suited or self._run.servers[:1]  # if none suits, one stands in, to be listed as left out
            ]
            metafunc.parametrize("served", params, indirect=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_pycollect_makeitem(self) -> Generator[None, Any, Any]:
        made = yield
        if isinstance(made, list):
            made = [item for item in made if self._exists(item)]
            self._made |= {item.nodeid: item for item in made}
        return made

    def _exists(self, item: pytest.Item) -> bool:
        """Tell whether this kind of run has the case at all. One that it does not have is not listed as left out."""
        run, server = self._run, server_of(item)
        if run.only_marked:
            if server and not server.settings.cache and requirements()[requirement_of(item)].shows_quantization:
                return False  # this variant has turned the quantized cache off
            if any(one.is_turboquant for one in run.deployments) and shows_a_known_fault(item):
                item.add_marker("shows_a_known_fault")
            if not any(map(item.get_closest_marker, run.only_marked)):
                return False
        if isinstance(deployment := parameters_of(item).get("deployment"), Deployment) and not deployment.is_turboquant:
            return bool(item.get_closest_marker("starts_a_deployment"))  # the others know only TurboQuant's bytes
        if item.get_closest_marker("for_deployments"):
            return bool(run.has_deployment or run.only_marked) if server else bool(run.deployments)
        each = item.get_closest_marker("for_each")
        return each is None or bool(self._listed_by_subject(*each.args))

    def _cases_named(self, session: pytest.Session) -> list[pytest.Item]:
        """Return all cases that the arguments name, also from files that --ignore or --lf kept pytest from reading."""
        folders = session.config.stash[CASE_FOLDERS]
        paths = folders.named
        read = {item.path for item in self._made.values()}
        for file in folders.files():
            if file not in read and is_under(id_of(file), [path.partition("::")[0] for path in paths]):
                with suppress(pytest.Collector.CollectError):  # which has been reported already
                    module_of(file, session).collect()
        return [item for item in self._made.values() if is_under(item.nodeid, paths)]

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """Add the markers that `-m` selects by. Every case gates every architecture; the target decides how it runs."""
        for marker in (layer_of(item.nodeid), *TARGETS, *(["gpu"] if Need.GPU in needs_of(item) else [])):
            item.add_marker(marker)

    def _unmet_needs(self, item: pytest.Item) -> list[Need | MinContext]:
        server = server_of(item)
        met = needs_met_by(self._run.target) | (server.meets if server else set())
        # Of the suite's served cases, the others are about kernels, which a symbolic model does not run.
        if server and server.is_emulated and (Need.TRAFFIC in needs_of(item) or is_own(item)):
            met.add(Need.E2E)
        return unmet(needs_of(item), met, server.settings.context if server else None)

    def _why_left_out(self, item: pytest.Item) -> str | None:
        missing = self._unmet_needs(item)
        return self._run.target.kind.reasons.get(missing[0], missing[0].reason) if missing else None

    def _presets_left_out(self, reasons: dict[pytest.Item, str | None]) -> dict[str, dict[str, str]]:
        """Say, for each requirement and preset that no case of the run has, why not. A case that runs has no reason."""
        given = {preset for item in reasons if server_of(item) for preset in presets_of(item)}
        presets = own_presets(self._run.target) or (PRESETS if self._run.target.kind.adapter else given)
        left_out: dict[str, dict[str, str]] = {}
        for id in requirements():
            cases = {item: reason for item, reason in reasons.items() if requirement_of(item) == id}
            for preset in presets:
                why = [reason for item, reason in cases.items() if preset in presets_of(item)]
                if not why:
                    why = list(cases.values()) if all(cases.values()) else ["no case has this preset"]
                if all(why):
                    left_out.setdefault(id, {})[preset] = str(why[0]) if why else "not selected"
        return left_out

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Account for every case, once all options and plugins have had their say, and keep those that can run."""
        config = session.config
        items = session.items
        selected = {item.nodeid for item in items}
        named = [argument.partition("::")[2] for argument in config.args]
        self._run.collected = collected = Collected()
        reasons: dict[pytest.Item, str | None] = {}
        for item in ({case.nodeid: case for case in [*self._cases_named(session), *items]}).values():
            asked_for = self._run.slow or item.name in named or item.name.partition("[")[0] in named
            if item.get_closest_marker("slow") and not asked_for:
                reasons[item] = self._why_left_out(item) or "it runs only with -m slow"
                collected.not_selected.append(item.nodeid)
            elif item.nodeid not in selected:
                reasons[item] = "not selected"
                collected.not_selected.append(item.nodeid)
                collected.deselected += 1
            else:
                reasons[item] = self._why_left_out(item)
                collected.selected_requirements.append(requirement_of(item))
                if reason := reasons[item]:
                    collected.left_out[item.nodeid] = reason
                    collected.unmet_needs[item.nodeid] = [need.slug for need in self._unmet_needs(item)]
        collected.presets_left_out = self._presets_left_out(reasons)
        config.hook.pytest_deselected(items=[item for item in items if reasons[item]])
        items[:] = sorted((item for item in items if not reasons[item]), key=lambda item: place_of(item, self._run))
        collected.groups = groups_of(items, self._run)
        collected.cases = {item.nodeid: requirement_of(item) for item in items}
