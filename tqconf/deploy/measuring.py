"""Serve a real model with one cache type after another, and measure the quality and the decode speed of each."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.machine.gpu_load import require_idle
from tqconf.machine.gpus import Gpu, lock_gpu
from tqconf.outcomes.errors import HarnessError, Inconclusive, Refused, Violation
from tqconf.quality.comparison import Quality, compare, shared_context
from tqconf.quality.reading import Reading, read
from tqconf.servers.booting import TimeLimits
from tqconf.servers.engines.base import Recipe
from tqconf.servers.launcher import Launcher
from tqconf.servers.memory_budget import MemoryBudget
from tqconf.servers.placement import gpus_of
from tqconf.servers.pool import DEFAULT_SECONDS, ServerPool
from tqconf.servers.server_spec import CONTROL, GIVEN, ServerSpec
from tqconf.speed.timing import Decoding

RUNS = 3  # of each speed: enough to drop one slow run, and too few for a verdict
_FAILURES = (Violation, Refused, HarnessError)


@dataclass(frozen=True)
class DecodeSpeed:
    tokens_per_second: float
    prompt_tokens: int  # that were aimed at; the prompt is somewhat shorter


@dataclass
class Measured:
    """What one recipe costs. A figure that could not be taken is None, and `why_not` has the reason."""

    recipe: Recipe
    quality: Quality | None = None  # `quality.whole.decode` has `kl`, `same_top` and `perplexity_loss`
    within_limit: bool | None = None  # also None if the loss is too close to the limit to decide
    shallow: DecodeSpeed | None = None
    deep: DecodeSpeed | None = None
    why_not: dict[str, str] = field(default_factory=dict)  # by "start", "quality", "limit", "shallow" or "deep"


@dataclass(frozen=True)
class _ControlReading:
    """What the control made of the text."""

    context: int
    reading: Reading


def _alone(pool: ServerPool, recipe: Recipe, name: str) -> ServerUnderTest:
    """Return a server for which no other one is ever booted."""
    return ServerUnderTest(pool, replace(ServerSpec.of(recipe, name), control=None, explains_failures=False))


def _ask_control(control: ServerUnderTest, text: str, recipes: Sequence[Recipe]) -> _ControlReading | str:
    """Return its reading, within a context that every recipe's flags allow, or else why there is none."""
    try:
        context = min([shared_context(control), *filter(None, (recipe.settings.context for recipe in recipes))])
        return _ControlReading(context, read(control, text, context))
    except _FAILURES as failure:
        return f"the unquantized control gives nothing to compare with: {failure}"


def _add_quality(
    row: Measured, served: ServerUnderTest, expected: _ControlReading | str, text: str, limit: float
) -> None:
    if isinstance(expected, str):
        row.why_not["quality"] = expected
        return
    try:
        row.quality = compare(expected.reading, read(served, text, expected.context))
        row.quality.assert_within(limit)
        row.within_limit = True
    except _FAILURES as failure:
        row.why_not["limit" if row.quality else "quality"] = str(failure)
        row.within_limit = False if row.quality and not isinstance(failure, Inconclusive) else None


def _speed(row: Measured, served: ServerUnderTest, depth: str, context: int, gpu: Gpu | None) -> DecodeSpeed | None:
    """Time right answers to new prompts, which are the same for every recipe."""
    try:
        runs = [Decoding(depth, 1).run(served, context, [(depth, number)]) for number in range(RUNS)]
        if gpu and served.settings.gpus == 1:  # a rank that waits for another can keep its own GPU busy
            require_idle(gpu)
    except _FAILURES as failure:
        row.why_not[depth] = str(failure)
        return None
    return DecodeSpeed(median(run.rate for run in runs), runs[0].prompt_tokens)


def measure(
    recipe: Recipe,
    variants: Sequence[Recipe],
    *,
    text: str,
    limit: float,
    gpu: Gpu | None,
    logs: Path,
    say: Callable[[str], None] = lambda line: None,
    time_limits: TimeLimits | None = None,
) -> list[Measured]:
    """Return a row for each variant, in their order. One server is up at a time, and the control boots once.

    The control is `recipe` with an unquantized cache, and a variant that equals it is measured in that same boot.
    `text` comes from `load_text`, and `limit` from `Floors.perplexity_loss`. `say` gets lines of progress.
    """
    plain = replace(recipe.engine.control(recipe), name=f"{recipe.name}-control")
    budget = MemoryBudget.now(gpu, 0, variants)
    pool = ServerPool(Launcher(gpu), budget, [], logs, time_limits or TimeLimits(DEFAULT_SECONDS), say)
    rows = [Measured(variant) for variant in variants]
    with lock_gpu(*gpus_of(recipe, gpu), exclusive=True), closing(pool):
        control = _alone(pool, plain, CONTROL)
        expected = _ask_control(control, text, variants)
        for row in sorted(rows, key=lambda row: row.recipe != plain):
            served = control if row.recipe == plain else _alone(pool, row.recipe, GIVEN)
            if served is not control:
                pool.close()
            try:
                served.connect()
                context = shared_context(served) if isinstance(expected, str) else expected.context
            except _FAILURES as failure:
                row.why_not["start"] = str(failure)
                continue
            say(f"measuring the quality and the speed of {row.recipe.name}")
            _add_quality(row, served, expected, text, limit)
            row.shallow = _speed(row, served, "shallow", context, gpu)
            row.deep = _speed(row, served, "deep", context, gpu)
    return rows
