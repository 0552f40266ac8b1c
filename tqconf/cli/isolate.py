"""`tqconf isolate RECIPE`"""

import shlex
from argparse import Namespace

from tqconf.deploy.isolation import Isolation, isolate, speed_of
from tqconf.deploy.judging import VariantResults
from tqconf.machine.gpus import choose_gpus
from tqconf.outcomes.errors import HarnessError
from tqconf.recipes.deployed_model import find_model
from tqconf.recipes.deployment_inputs import on_canary_like
from tqconf.recipes.launch_files.supplied import as_options
from tqconf.recipes.recipe_files import read_launch
from tqconf.recipes.variants import Variant, in_words
from tqconf.servers.placement import device_for


def _show(variant: Variant, results: VariantResults) -> None:
    if results.failures:
        first = results.failures[0]
        line = f"WRONG  {in_words(variant)}: {first.requirement} {first.message} {first.fault or ''}"
    else:
        line = f"right  {in_words(variant)}: {results.passed} cases passed; {speed_of(results):.0f} tokens/s"
    print(line.strip(), flush=True)


def _conclusions(found: Isolation | None) -> list[str]:
    if found is None:
        return ["The recipe is correct on the canary."]
    combinations = [" + ".join(settings) or "it fails with everything off" for settings in found.smallest_failing]
    lines = [f"Smallest failing combination: {combination}" for combination in combinations]
    lines += [
        f"Fastest correct, keeping {kept}: {in_words(variant)} ({found.speeds[variant]:.0f} tokens/s)"
        for variant, kept in found.fastest.items()
    ]
    return lines if found.fastest else [*lines, "No variant that keeps TurboQuant is correct."]


def main(options: Namespace) -> int:
    launch = read_launch(options.recipe, options.service, options.tq_set, command=options.command_line, to_start=True)
    recipe = on_canary_like(find_model(launch, options.tq_model_config), launch.recipe)
    gpus = choose_gpus(device_for(recipe, options.device, None), None)
    if not gpus and not recipe.launch:
        check = ["tqconf", "check", options.recipe, *as_options(options.tq_set)]
        raise HarnessError(f"serving with vLLM needs a GPU. Without one, run: {shlex.join(check)}")
    arguments = [f"--tq-recipe={options.recipe}", "--tq-canary", f"--tq-device={options.device}"]
    arguments += as_options(options.tq_set)
    arguments += [f"--tq-service={options.service}"] if options.service else []
    arguments += [f"--tq-model-config={options.tq_model_config}"] if options.tq_model_config else []

    found = isolate(recipe, arguments, options.logs.absolute(), _show)

    parts = recipe.engine.on_gpu(recipe, next(iter(gpus), None)).untested
    untested = [f"Untested on the canary: {', '.join(parts)}"] if parts else []
    print("", *_conclusions(found), *untested, sep="\n")
    return 1 if found else 0
