"""`tqconf isolate RECIPE`: the search of `check`, with each variant served by the recipe's own command, and timed."""

from argparse import Namespace
from itertools import count

from tqconf.deploy.judging import VariantResults, judge
from tqconf.outcomes.errors import HarnessError
from tqconf.machine.gpus import choose_gpus
from tqconf.recipes.deployed_model import find_model
from tqconf.recipes.deployment_inputs import on_canary_like
from tqconf.servers.engines.base import Fallback
from tqconf.servers.placement import device_for
from tqconf.recipes.recipe_files import read_launch
from tqconf.recipes.variants import FEATURES, Variant, fallbacks_of, in_words, search, smallest_failing

Speeds = dict[Variant, float | None]  # in tokens/s; None for a variant that is wrong


def _speed(variant: Variant, judgement: VariantResults) -> float | None:
    """Print a line about a variant, and return its speed if it is right."""
    if judgement.failures:
        first = judgement.failures[0]
        print(
            f"WRONG  {in_words(variant)}: {first.requirement} {first.message} {first.fault or ''}".strip(), flush=True
        )
        return None
    if judgement.why_inconclusive:
        raise HarnessError(f"{in_words(variant)} could not be judged: {judgement.why_inconclusive[0]}")
    speed = next(result.speeds["tokens/s"] for result in judgement.results if result.speeds)
    print(f"right  {in_words(variant)}: {judgement.passed} cases passed; {speed:.0f} tokens/s", flush=True)
    return speed


def _conclusions(fallbacks: list[Fallback], speeds: Speeds) -> list[str]:
    right = {variant: speed for variant, speed in speeds.items() if speed}
    failing = smallest_failing(fallbacks, {variant: variant in right for variant in speeds})
    lines = [f"Smallest failing combination: {' + '.join(one) or 'it fails with everything off'}" for one in failing]
    features = [fallback.setting for fallback in fallbacks if fallback.setting in FEATURES]
    fastest: dict[Variant, str] = {}
    for kept in (features, features[:1]):
        if keeping := [variant for variant in right if not any(fallback.setting in kept for fallback in variant)]:
            fastest.setdefault(max(keeping, key=right.__getitem__), " and ".join(kept))
    lines += [
        f"Fastest correct, keeping {kept}: {in_words(variant)} ({right[variant]:.0f} tokens/s)"
        for variant, kept in fastest.items()
    ]
    return lines if fastest else [*lines, "No variant that keeps TurboQuant is correct."]


def main(options: Namespace) -> int:
    launch = read_launch(options.recipe, options.service)
    recipe = on_canary_like(find_model(launch, options.tq_model_config), launch.recipe)
    gpus = choose_gpus(device_for(recipe, options.device, None), None)
    if not gpus and not recipe.launch:
        raise HarnessError("serving with vLLM needs a GPU")
    arguments = [
        f"--tq-recipe={options.recipe}",
        "--tq-canary",
        f"--tq-device={options.device}",
        "--tq-judge=with-speed",
    ]
    arguments += [f"--tq-service={options.service}"] if options.service else []
    arguments += [f"--tq-model-config={options.tq_model_config}"] if options.tq_model_config else []
    speeds: Speeds = {}
    has_answered: list[bool] = []
    rounds = count(1)

    def serve(variants: list[Variant]) -> dict[Variant, bool]:
        title = f"round-{next(rounds)}"
        for variant, judgement in judge(title, arguments, variants, options.logs.absolute() / title).items():
            speeds[variant] = _speed(variant, judgement)
            has_answered.append(bool(judgement.passed) or any(one.symptom != "crash" for one in judgement.failures))
        return {variant: speeds[variant] is not None for variant in variants}

    if serve([()])[()]:
        lines = ["The recipe is correct on the canary."]
    else:
        fallbacks = fallbacks_of(recipe)
        list(search(fallbacks, serve))
        if not any(has_answered):
            raise HarnessError(
                "no variant gave an answer, not even with an unquantized cache, so no setting is to blame"
            )
        lines = _conclusions(fallbacks, speeds)
    parts = recipe.engine.on_gpu(recipe, next(iter(gpus), None)).untested
    untested = [f"Untested on the canary: {', '.join(parts)}"] if parts else []
    print("", *lines, *untested, sep="\n")
    return 0 if speeds[()] else 1
