"""Serve a real model with one type of cache after another, and measure the quality and the decode speed of each."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.machine.gpu_load import require_idle
from tqconf.machine.gpus import Gpu, lock_gpu
from tqconf.outcomes.errors import HarnessError, Inconclusive, Refused, Violation
from tqconf.quality.comparison import compare, shared_context
from tqconf.quality.reading import Reading, read
from tqconf.report.model import CacheCost
from tqconf.runner.progress import say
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
class Bench:
    """What every type of cache is measured with."""

    gpu: Gpu | None
    text: str
    perplexity_limit: float

    def _speed(self, served: ServerUnderTest, depth: str, context: int) -> float:
        """Time right answers to new prompts, which are the same for every type."""
        runs = [Decoding(depth, 1).run(served, context, [(depth, number)]) for number in range(RUNS)]
        if self.gpu and served.settings.gpus == 1:  # a rank that waits for another can keep its own GPU busy
            require_idle(self.gpu)
        return median(run.rate for run in runs)

    def _cost(self, served: ServerUnderTest, expected: Reading, context: int) -> CacheCost:
        """Return the figures that can be taken. A server that cannot give its quality is not timed."""
        cost = CacheCost()
        try:
            quality = compare(expected, read(served, self.text, context))
            decode = quality.whole.decode
            cost.kl, cost.same_top, cost.perplexity_loss = decode.kl, decode.same_top, decode.perplexity_loss
            try:
                quality.assert_within(self.perplexity_limit)
            except (Violation, Inconclusive) as doubt:
                cost.remark, cost.is_unusable = str(doubt), isinstance(doubt, Violation)
            cost.shallow_speed = self._speed(served, "shallow", context)
            cost.deep_speed = self._speed(served, "deep", context)
        except _FAILURES as failure:
            cost.remark = cost.remark or str(failure)
            cost.is_unusable |= isinstance(failure, Violation | Refused)
        return cost

    def measure(self, recipes: Sequence[Recipe], logs: Path) -> tuple[int, list[CacheCost]]:
        """Return the context that was used, and the cost of each recipe. The first is the unquantized control.

        One server is up at a time, and each boots once. A control that gives no reading raises its failure.
        """
        budget = MemoryBudget.now(self.gpu, 0, recipes)
        pool = ServerPool(Launcher(self.gpu), budget, [], logs, TimeLimits(DEFAULT_SECONDS), say)
        specs = [ServerSpec.of(recipe, GIVEN if index else CONTROL) for index, recipe in enumerate(recipes)]
        servers = [ServerUnderTest(pool, replace(spec, control=None, explains_failures=False)) for spec in specs]
        with lock_gpu(*gpus_of(recipes[0], self.gpu), exclusive=True), closing(pool):
            context = shared_context(servers[0])
            expected = read(servers[0], self.text, context)
            costs = []
            for served in servers:
                say(f"measuring {served.spec.recipe.name} ...")
                costs.append(self._cost(served, expected, context))
                pool.close()
        return context, costs
