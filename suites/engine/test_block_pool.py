"""Whole requests through the build's own scheduler and block pool, with no model behind them."""

from operator import methodcaller

import pytest

from tqconf.outcomes.errors import Inconclusive
from tqconf.plugin.markers import needs, requirement
from tqconf.spec.needs import Need
from tqconf.spec.planning import CachePlan, Drafter, PlanRequest
from tqconf.spec.scheduling import DryRequest
from tqconf.subjects.process import SubjectProcess

from .run_checks import assert_requests_end

pytestmark = needs(Need.PLANNER)
HYBRID = "qwen3.6-27b"
LONGEST_THAT_FITS = ("max_model_len", -1)


@requirement("ENG-23")
@pytest.mark.parametrize(("model", "blocks", "drafts"), [("qwen3-8b", 200, 0), (HYBRID, 60, 0), (HYBRID, 60, 3)])
def test_request_that_fills_the_context(
    subject_process: SubjectProcess, seed: int, model: str, blocks: int, drafts: int
) -> None:
    """The build picks the longest context that fits in so many blocks, so the request needs about all of them."""
    settings = (LONGEST_THAT_FITS, ("num_gpu_blocks_override", blocks))
    engine = PlanRequest(model, "4bit_nc", drafts=drafts, drafter="mtp", prefix_caching=True, settings=settings)

    assert_requests_end(subject_process, engine, [DryRequest(None, 8)], seed)


@requirement("ENG-23")
@pytest.mark.parametrize("drafter", ["ngram", "mtp"])
def test_drafts_across_a_hybrids_block_edge(subject_process: SubjectProcess, seed: int, drafter: Drafter) -> None:
    """A step's drafts reach into a new block and are rejected, and the next step may have too few to reach it."""
    settings = (("async_scheduling", False),) if drafter == "ngram" else ()  # or every step has the most drafts
    engine = PlanRequest(HYBRID, "4bit_nc", drafts=3, drafter=drafter, prefix_caching=True, settings=settings)
    plan: CachePlan = subject_process.call(methodcaller("plan_cache", engine))
    block = max(layer.block_tokens for layer in plan.layers.values() if layer.kind == "turboquant")
    lengths = range(2 * block - 8, 2 * block + 3)
    requests = [DryRequest(length, 16, text) for text in range(8) for length in lengths]

    run = assert_requests_end(subject_process, engine, requests, seed)

    if not run.rejected_drafts:
        raise Inconclusive("no draft was scheduled and rejected")
