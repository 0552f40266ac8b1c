"""`tqconf isolate RECIPE`: serve each variant of a recipe on a canary, and let the cases judge it."""

import sys
from argparse import Namespace
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from subprocess import DEVNULL

from tqconf.cli.run import run_cases
from tqconf.core.errors import HarnessError, Violation
from tqconf.core.gpus import Gpu, choose_gpus, lock_gpu
from tqconf.servers.engines.base import Fallback, Recipe
from tqconf.servers.launcher import Launcher
from tqconf.servers.pool import DEFAULT_SECONDS, ServerPool
from tqconf.servers.recipe_files import load_recipe
from tqconf.servers.server_spec import ServerSpec
from tqconf.servers.variants import FEATURES, Variant, applied, fallbacks_of, smallest_failing, worth_trying

CASES = [
    "suites/e2e/test_canary.py",
    "suites/e2e/test_throughput.py::test_decode_speed[server=given-depth=shallow-concurrency=1]",
]
BATCH_CASES = ["test_requests_side_by_side", "test_long_prompt_joins_a_running_request"]
Speeds = dict[Variant, float | None]  # in tokens/s; None for a variant that is wrong


def _name(variant: Variant) -> str:
    return " with ".join(fallback.name for fallback in variant) or "the recipe as it is"


def _judge(pool: ServerPool, spec: ServerSpec, gpu: Gpu | None) -> tuple[float | None, str]:
    """Run the cases on a variant's server. Return its speed if it is right, and a line about it."""
    try:
        url = pool.get(spec).transport.url
    except Violation as violation:
        return None, f"{violation} {violation.fault or ''}"
    # A running server may not tell that it takes one request at a time, and these cases would then end unjudged.
    lacking = [] if spec.settings.batches else BATCH_CASES
    arguments = [
        f"--tq-server={url}",
        "--tq-may-crash",
        *CASES,
        *(f"--deselect={CASES[0]}::{case}" for case in lacking),
    ]
    with lock_gpu(gpu, exclusive=True):
        report = run_cases([*arguments, "-x"], output=DEVNULL)
    if failures := report.failures():
        return None, f"{failures[0].requirement} {failures[0].message} {failures[0].fault or ''}"
    if not report.complete_but_for_speeds:
        reasons = [*report.problems, *(result.message for result in report.results if result.outcome == "error")]
        raise HarnessError(f"{spec.recipe.name} could not be judged: {reasons[0]}")
    speed = report.results[-1].speeds["tokens/s"]
    return speed, f"{report.counts()['passed']} cases passed; {speed:.0f} tokens/s"


def _search(recipe: Recipe, fallbacks: list[Fallback], gpu: Gpu | None, logs: Path) -> Speeds:
    """Turn down one setting at a time, then pairs of those that did not help, and so on."""
    speeds: Speeds = {}
    for size in range(1, len(fallbacks) + 2):
        variants = worth_trying(fallbacks, size, {variant: bool(speeds[variant]) for variant in speeds})
        specs = {
            variant: ServerSpec.of(replace(applied(recipe, variant), name=_name(variant).lstrip("-").replace(" ", "_")))
            for variant in ([(), *variants] if size == 1 else variants)
        }
        if not specs:
            break
        pool = ServerPool(Launcher(gpu), list(specs.values()), logs / f"round-{size}", DEFAULT_SECONDS, _say)
        with closing(pool):
            for variant, spec in specs.items():
                speeds[variant], line = _judge(pool, spec, gpu)
                print(f"{'right' if speeds[variant] else 'WRONG'}  {_name(variant)}: {line}".strip(), flush=True)
                if speeds[()]:
                    return speeds
    return speeds


def _say(line: str) -> None:
    print(line, file=sys.stderr)


def _conclusions(fallbacks: list[Fallback], speeds: Speeds) -> list[str]:
    right = {variant: speed for variant, speed in speeds.items() if speed}
    failing = smallest_failing(fallbacks, {variant: variant in right for variant in speeds})
    lines = [f"Smallest failing combination: {' + '.join(one) or 'it fails with everything off'}" for one in failing]
    features = [fallback.setting for fallback in fallbacks if fallback.setting in FEATURES]
    fastest: dict[Variant, str] = {}
    for kept in (features, features[:1]):
        if keeping := [variant for variant in right if not any(fallback.setting in kept for fallback in variant)]:
            fastest.setdefault(max(keeping, key=right.__getitem__), " and ".join(kept))
    lines += [f"Fastest correct, keeping {kept}: {_name(v)} ({right[v]:.0f} tokens/s)" for v, kept in fastest.items()]
    return lines if fastest else [*lines, "No variant that keeps TurboQuant is correct."]


def main(options: Namespace) -> int:
    recipe = load_recipe(options.recipe, on_canary=True, service=options.service)
    gpu = next(iter(choose_gpus(options.device, None)), None)
    if gpu is None and not recipe.launch:
        raise HarnessError("serving with vLLM needs a GPU")
    fallbacks = fallbacks_of(recipe)
    speeds = _search(recipe, fallbacks, gpu, options.logs.absolute())
    lines = ["The recipe is correct on the canary."] if speeds[()] else _conclusions(fallbacks, speeds)
    untested = [f"Untested on the canary: {', '.join(recipe.untested)}"] if recipe.untested else []
    print("", *lines, *untested, sep="\n")
    return 0 if speeds[()] else 1
