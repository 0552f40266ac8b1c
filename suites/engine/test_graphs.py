"""Capture and replay. The build's own resolution decides what is captured; a batch with no graph runs eagerly."""

from typing import Any

import pytest

from tqconf.attention.drivers import Drivers
from tqconf.plugin.markers import needs, requirement
from tqconf.spec.attention import EngineConfig, Layer
from tqconf.spec.needs import Need

from .shared_checks import assert_replay_follows_the_batch, assert_replay_reads_the_context

MODES = ["NONE", "PIECEWISE", "FULL", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE"]
PROPOSERS = [("dense", "ngram"), ("hybrid", "ngram"), ("hybrid", "mtp")]


def grouped(preset: str = "4bit_nc") -> Layer:
    """Forks route verify steps to kernels of their own only from 8 query heads on, in groups."""
    return Layer(preset, query_heads=8, kv_heads=2)


@requirement("ENG-3")
@pytest.mark.parametrize(("model", "speculation"), [("dense", None), ("dense", "ngram"), ("hybrid", "mtp")])
def test_capture_reads_nothing_back_to_the_host(drivers: Drivers, model: Any, speculation: Any) -> None:
    """The capture itself raises the violation, on either device."""
    engine = drivers.engine(EngineConfig(grouped(), model, speculation))
    engine.require_graphs()

    engine.capture(requests=[2])


@requirement("ENG-4")
@pytest.mark.parametrize(("preset", "model", "speculation"), [("4bit_nc", "dense", "ngram"), ("k8v4", "hybrid", "mtp")])
def test_replayed_verify_step_reads_the_cached_context(
    drivers: Drivers, preset: str, model: Any, speculation: Any
) -> None:
    engine = drivers.engine(EngineConfig(grouped(preset), model, speculation))

    assert_replay_reads_the_context(engine, lengths=[24, 17])


def graph_matrix() -> list[Any]:
    """A few that cover each value on a CPU, and the rest of the product where it is cheap."""
    quick = [
        ("FULL_AND_PIECEWISE", "dense", None, 0),
        ("FULL", "hybrid", None, 0),
        ("FULL_DECODE_ONLY", "dense", "ngram", 1),
        ("FULL_AND_PIECEWISE", "hybrid", "mtp", 2),
        ("PIECEWISE", "hybrid", "ngram", 5),
    ]
    plain = [(mode, model, None, 0) for mode in MODES for model in ("dense", "hybrid")]
    speculative = [(mode, *proposer, drafts) for mode in MODES for proposer in PROPOSERS for drafts in range(1, 6)]
    return [*quick, *(pytest.param(*row, marks=needs(Need.GPU)) for row in [*plain, *speculative] if row not in quick)]


@requirement("ENG-8")
@pytest.mark.parametrize(("graphs", "model", "speculation", "drafts"), graph_matrix())
def test_replay_follows_lengths_pages_and_batch_size(
    drivers: Drivers, graphs: str, model: Any, speculation: Any, drafts: int
) -> None:
    layer = grouped() if speculation == "mtp" else Layer(query_heads=1, kv_heads=1)
    engine = drivers.engine(EngineConfig(layer, model, speculation, drafts, graphs, max_requests=3))

    assert_replay_follows_the_batch(engine)
