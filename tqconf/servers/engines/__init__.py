"""All that differs between serving engines. Every subclass of `ServingEngine` in this folder is found by itself."""

import pkgutil
from collections.abc import Sequence
from functools import cache
from importlib import import_module

from tqconf.servers.engines.base import ServingEngine
from tqconf.servers.engines.vllm import VLLM


@cache
def all_engines() -> list[ServingEngine]:
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    return [engine() for engine in ServingEngine.__subclasses__()]


def engine_launched_by(launch: Sequence[str], words: Sequence[str]) -> ServingEngine:
    """Tell a command's engine by its program, or by hints such as an image's name. With neither, it is vLLM."""
    others = [engine for engine in all_engines() if engine != VLLM]
    found = [engine for engine in others if engine.is_program(launch[-1])]
    found += [engine for engine in others if engine.is_hinted_at(launch, words)]
    return found[0] if found else VLLM
