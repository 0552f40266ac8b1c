"""The decorators with which a case says what it tests and needs, and the reading of them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import pytest

from reference_kernels.formats import DEFAULT_PRESET
from tqconf.e2e.control_record import UpcomingCase
from tqconf.paths import OWN_CASES_FILE
from tqconf.report.model import layer_of
from tqconf.servers.server_spec import ServerSpec
from tqconf.spec.catalog import requirements
from tqconf.spec.needs import OF_THE_SUBJECT, MinContext, Need

INTERNAL_MARKERS = {
    "requirement(id)": "the requirement that a case tests",
    "needs(*needs)": "what a subject or server must have for a case to run",
    "by_preset(names, rows)": "a kernel case's parameters, of which one is the preset",
    "for_each(listing)": "a kernel case for each preset in one of the subject's own lists",
    "with_presets(*presets)": "the presets of a case whose id names none",
    "judges_deployments": "a served case that `tqconf check` and `isolate` run too",
    "for_deployments": "a case that only `tqconf check` and `isolate` run",
    "starts_a_deployment": "the case that tells whether a deployment starts at all, so it comes first",
    "fits_a_deployment": "a case that measures a deployment's memory",
    "needs_no_start": "a case that runs even if the deployment does not start, since it tells what else to change",
    "ranks_variants": "the speed case by which `tqconf isolate` ranks the variants that are right",
    "shows_a_known_fault": "the smallest case of a known fault, by which `tqconf check` tells what else a build has",
    "sets_floors": "a speed case that `tqconf calibrate` runs",
    "large": "a case that needs much of the GPU's memory, so it runs after the servers have stopped",
    "asks_control(ask)": "a served case whose questions to the control can be asked beforehand",
}
CHILD_PROCESSES = ("compiler_process", "subject_process")  # the fixtures that start one, which their cases share
large = pytest.mark.large
sets_floors = pytest.mark.sets_floors
judges_deployments = pytest.mark.judges_deployments
for_deployments = pytest.mark.for_deployments
starts_a_deployment = pytest.mark.starts_a_deployment
fits_a_deployment = pytest.mark.fits_a_deployment
needs_no_start = pytest.mark.needs_no_start
ranks_variants = pytest.mark.ranks_variants
needs_traffic = pytest.mark.needs(
    Need.CANARY, Need.DICE, Need.HTTP_SERVER, Need.MAY_CRASH, Need.TRAFFIC, MinContext(1024)
)


def requirement(id: str) -> pytest.MarkDecorator:
    """Cite the one requirement that a case tests."""
    return pytest.mark.requirement(id)


def needs(*needed: Need | MinContext) -> pytest.MarkDecorator:
    """Leave a case out, with the reason in the report, where the subject or the server lacks one of these."""
    return pytest.mark.needs(*needed)


def by_preset(names: str | Sequence[str], rows: Iterable[Any]) -> pytest.MarkDecorator:
    """Parametrize a kernel case by a table with a `preset` column, which a subject's own presets replace."""
    return pytest.mark.by_preset(names, list(rows))


def for_each(listing: Literal["types", "pairs"]) -> pytest.MarkDecorator:
    """Make a kernel case for each of a subject's further cache types, or for each pair of a key and a value type.

    A subject that has no such list has no such case.
    """
    return pytest.mark.for_each(listing)


def with_presets(*presets: str) -> pytest.MarkDecorator:
    """Set the `preset` and `presets` fixtures of a case that has no such parameter. The default is 4bit_nc."""
    return pytest.mark.with_presets(*presets)


def asks_control(ask: Callable[[UpcomingCase], object]) -> pytest.MarkDecorator:
    """Name a function that asks the control the case's `@recorded` questions. It only saves boots."""
    return pytest.mark.asks_control.with_args(ask)


def is_timed(item: pytest.Item) -> bool:
    return item.get_closest_marker("throughput") is not None


def child_process_of(item: pytest.Item) -> str | None:
    """Return the name of the fixture that gives a case a child process, if it takes one."""
    return next((name for name in CHILD_PROCESSES if name in getattr(item, "fixturenames", ())), None)


def requirement_of(item: pytest.Item) -> str:
    cited = [str(marker.args[0]) for marker in item.iter_markers("requirement")]
    if len(cited) != 1 or cited[0] not in requirements():
        raise pytest.UsageError(
            f"{item.nodeid} cites {' and '.join(cited) or 'nothing'}, but has to cite one requirement: "
            f"write @requirement(ID), with an id of docs/requirements.md or of your {OWN_CASES_FILE}"
        )
    return cited[0]


def needs_of(item: pytest.Item) -> list[Need | MinContext]:
    """Return what a case needs: of the subject, which includes the layer of its folder, and then of the server."""
    listed = [need for marker in reversed(list(item.iter_markers("needs"))) for need in marker.args]
    if unknown := [need for need in listed if not isinstance(need, (Need, MinContext))]:
        raise TypeError(f"{item.name} needs {unknown[0]!r}, which is neither a Need nor a MinContext")
    listed.append(Need[layer_of(item.nodeid).upper()])
    return [*(need for need in OF_THE_SUBJECT if need in listed), *(n for n in listed if n not in OF_THE_SUBJECT)]


def parameters_of(item: pytest.Item) -> dict[str, Any]:
    return item.callspec.params if hasattr(item, "callspec") else {}


def server_of(item: pytest.Item) -> ServerSpec | None:
    """Return the server that an end-to-end case runs on."""
    return parameters_of(item).get("served")


def variant_of(item: pytest.Item) -> str | None:
    """Return the name of the server or the deployment that a case runs with."""
    given = server_of(item) or parameters_of(item).get("deployment")
    return given.name if given else None


def presets_of(item: pytest.Item) -> tuple[str, ...]:
    """Return the presets, or the server's cache type, that a case runs with."""
    if server := server_of(item):
        return (server.settings.cache or "the server's own",)
    if deployment := parameters_of(item).get("deployment"):
        return (deployment.preset,)
    if "preset" in parameters_of(item):
        return (parameters_of(item)["preset"],)
    return marker.args if (marker := item.get_closest_marker("with_presets")) else (DEFAULT_PRESET,)
