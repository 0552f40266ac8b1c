"""`tqconf isolate RECIPE`: each variant is served on a canary, checked, and timed if it is right."""

import sys
from argparse import Namespace
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from tqconf.canaries.tasks import hop_task, longest_prompt
from tqconf.cards import Card
from tqconf.checks.copying import one_by_one, right_tokens
from tqconf.outcomes import HarnessError, Violation
from tqconf.recipes.loading import load_recipe
from tqconf.recipes.recipe import Recipe
from tqconf.recipes.variants import FEATURES, Step, Variant, applied, smallest_failing, steps_of, worth_trying
from tqconf.report.secrets import scrub
from tqconf.serving.launching import Launcher
from tqconf.serving.pool import DEFAULT_SECONDS, DoesNotBoot, ServerPool
from tqconf.serving.served import Served
from tqconf.serving.setups import Setup
from tqconf.serving.timing import Timing, Workload
from tqconf.target import choose_cards


@dataclass(frozen=True)
class Trial:
    told: str
    speed: float | None = None  # None: it is wrong


def _name(variant: Variant) -> str:
    return " with ".join(step.name for step in variant) or "the recipe as it is"


def _turn(card: Card | None, *, alone: bool) -> AbstractContextManager[None]:
    return card.turn(alone=alone) if card else nullcontext()


def _try(served: Served, card: Card | None) -> Trial:
    """The longest prompt goes twice, so that it can hit the prefix cache."""
    try:
        with _turn(card, alone=False):
            lengths = sorted({min(length, longest_prompt(served.context)) for length in (200, 2000, 12_000)})
            tasks = [hop_task(length, 0) for length in [*lengths, lengths[-1]]]
            replies = one_by_one(tasks, cached=True)(served.server)
        counts = [(right_tokens(task, reply), len(task.answer)) for task, reply in zip(tasks, replies, strict=True)]
        told = "right tokens " + ", ".join(f"{right}/{total}" for right, total in counts)
        if any(right < total for right, total in counts):
            return Trial(told)
        with _turn(card, alone=True):
            timing = Timing(replace(served, setup=replace(served.setup, control=None)), Workload("shallow", 1), 0)
            timing.add_series()
        return Trial(told, median(timing.tested.rates))
    except Violation as violation:
        return Trial(scrub(" ".join(filter(None, [violation.message, violation.fault]))))


def _search(recipe: Recipe, steps: list[Step], launcher: Launcher, logs: Path) -> dict[Variant, Trial]:
    """One setting at a time, then pairs of those that did not help, and so on. A round's servers boot side by side."""
    trials: dict[Variant, Trial] = {}
    for size in range(1, len(steps) + 2):
        variants = [()] * (size == 1) + worth_trying(steps, size, {v: bool(t.speed) for v, t in trials.items()})
        if not variants:
            break
        setups = [
            Setup.of(applied(recipe, variant).renamed(_name(variant).lstrip("-").replace(" ", "_")))
            for variant in variants
        ]
        pool = ServerPool(
            launcher, setups, logs / f"round-{size}", DEFAULT_SECONDS, lambda line: print(line, file=sys.stderr)
        )
        with closing(pool):
            for variant, setup in zip(variants, setups, strict=True):
                try:
                    trials[variant] = trial = _try(Served(pool, setup), launcher.card)
                except DoesNotBoot as error:
                    raise HarnessError(f"{_name(variant)}: {error}") from None
                speed = f"; {trial.speed:.0f} tokens/s" if trial.speed else ""
                print(f"{'right' if trial.speed else 'WRONG'}  {_name(variant)}: {trial.told}{speed}", flush=True)
                if trials[()].speed:
                    return trials
    return trials


def _conclusions(steps: list[Step], trials: dict[Variant, Trial]) -> list[str]:
    speeds = {variant: trial.speed for variant, trial in trials.items() if trial.speed}
    failing = smallest_failing(steps, {variant: variant in speeds for variant in trials})
    lines = [f"Smallest failing combination: {' + '.join(one) or 'it fails with everything off'}" for one in failing]
    features = [feature for feature in FEATURES if any(step.setting == feature for step in steps)]
    fastest: dict[Variant, str] = {}
    for kept in (features, features[:1]):
        if candidates := [v for v in speeds if not any(step.setting in kept for step in v)]:
            fastest.setdefault(max(candidates, key=speeds.__getitem__), " and ".join(kept))
    lines += [f"Fastest correct, keeping {kept}: {_name(v)} ({speeds[v]:.0f} tokens/s)" for v, kept in fastest.items()]
    return lines if fastest else [*lines, "No variant that keeps TurboQuant is correct."]


def main(options: Namespace) -> int:
    recipe, card = load_recipe(options.recipe, on_canary=True), next(iter(choose_cards(options.device, None)), None)
    if card is None and not recipe.launch:
        raise HarnessError("serving with vLLM needs a GPU")
    steps = steps_of(recipe)
    trials = _search(recipe, steps, Launcher(card), options.logs.absolute())
    lines = ["The recipe is correct on the canary."] if trials[()].speed else _conclusions(steps, trials)
    untested = [f"Untested on the canary: {', '.join(recipe.untested)}"] if recipe.untested else []
    print("", *lines, *untested, sep="\n")
    return 0 if trials[()].speed else 1
