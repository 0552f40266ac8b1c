"""Fit a recipe to the `llama-server` that will run it. Forks and releases spell the same setting differently."""

import re
import subprocess
from contextlib import suppress
from dataclasses import replace
from functools import cache

from tqconf.recipes.llama import LlamaRecipe
from tqconf.recipes.recipe import Flag
from tqconf.subjects import USER_ENVIRONMENT

_SAME_FLAG = [
    ("--spec-draft-n-max", "--draft-max", "--draft-n", "--draft"),
    ("--spec-draft-n-min", "--draft-min", "--draft-n-min"),
    ("--spec-draft-ctx-size", "--ctx-size-draft"),
    ("--spec-draft-p-min", "--draft-p-min"),
]
_NGRAM_SETTING = re.compile(r"--spec-ngram-(?:[a-z0-9-]+-)?(size-n|size-m|min-hits)")


@cache
def _help(program: str, variables: tuple[tuple[str, str], ...]) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        environment = USER_ENVIRONMENT | dict(variables)
        return subprocess.run([program, "--help"], capture_output=True, text=True, env=environment, timeout=60).stdout
    return ""


def offered(help_text: str) -> dict[str, str]:
    """Each flag's entry. A flag that was removed keeps one, which says so."""
    entries = [entry for entry in re.split(r"\n(?=-)", help_text) if "has been removed" not in entry]
    heads = [(re.match(r"(-[\w-]+,? *)*", entry), entry) for entry in entries]
    return {flag: entry for head, entry in heads if head for flag in re.findall(r"-[\w-]+", head[0])}


def respelled(recipe: LlamaRecipe, entries: dict[str, str]) -> LlamaRecipe:
    """A flag that the build has under no name stays, for the server to complain of."""
    kinds = re.findall(r"[\w-]+", entries.get("--spec-type", ""))

    def respell(flag: Flag) -> Flag:
        name, *values = flag
        names = next((same for same in _SAME_FLAG if name in same), ())
        if ngram := _NGRAM_SETTING.fullmatch(name):
            names = (f"--spec-{recipe.value('--spec-type')}-{ngram[1]}", f"--spec-ngram-{ngram[1]}")
        if name == "--spec-type" and values:
            spellings = values[0], f"draft-{values[0]}", values[0].removeprefix("draft-")
            values[0] = next((kind for kind in spellings if kind in kinds), values[0])
        return next((one for one in (name, *names) if one in entries), name), *values

    if recipe.speculation == "draft_model" and entries:  # some builds must be told to use it, and others cannot be
        told = "draft-simple" in kinds
        recipe = recipe.with_flags("--spec-type", "draft-simple") if told else recipe.without("--spec-type")
    return replace(recipe, flags=tuple(map(respell, recipe.flags)))


def fitted(recipe: LlamaRecipe) -> LlamaRecipe:
    if not recipe.launches_directly:
        return recipe
    return respelled(recipe, offered(_help(recipe.launch[0], recipe.environment)))
