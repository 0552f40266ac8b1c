"""`tqconf doctor [RECIPE]`. It makes no CUDA context, so it is safe beside a running server."""

import os
import re
import shutil
from argparse import Namespace
from collections.abc import Iterator, Mapping
from importlib import metadata

from tqconf.cards import GIB, Card, visible_cards
from tqconf.outcomes import describe
from tqconf.recipes.loading import load_recipe
from tqconf.recipes.mistakes import Remark, mistakes
from tqconf.report.secrets import scrub
from tqconf.serving.launching import SERVER_BYTES

OLDEST_DRIVER = {"12": 525, "13": 580}  # by CUDA's major version
NEEDED_BYTES = 2 * SERVER_BYTES + GIB  # a canary's server and its control


def check_torch(card: Card, cuda: str | None, built_for: list[str]) -> Iterator[Remark]:
    """Code for sm_80 runs on sm_86, but not on sm_90. PTX runs on anything later, after a slow first start."""
    if not cuda:
        yield "problem", "torch is built without CUDA"
        return
    built = [(kind, int(arch)) for kind, arch in re.findall(r"(sm|compute)_(\d+)", " ".join(built_for))]
    if any(kind == "sm" and arch // 10 == card.arch // 10 and arch <= card.arch for kind, arch in built):
        yield "ok", f"torch has kernels for sm_{card.arch}, with CUDA {cuda}"
    elif any(kind == "compute" and arch <= card.arch for kind, arch in built):
        yield "warning", f"torch has only PTX for sm_{card.arch}, which the driver compiles at first use"
    else:
        yield "problem", f"torch has no kernels for sm_{card.arch}, only for {' '.join(built_for)}"
    if int(card.driver.split(".")[0]) < (oldest := OLDEST_DRIVER.get(cuda.split(".")[0], 0)):
        yield "problem", f"CUDA {cuda} needs driver {oldest} or later, and this is {card.driver}"


def _check_cards(cards: list[Card]) -> Iterator[Remark]:
    if not cards:
        yield "warning", "nvidia-smi shows no GPU, so cases can only be emulated, with --tq-device=cpu"
        return
    for card in cards:
        memory = f"{card.free_bytes / GIB:.1f} of {card.total_bytes / GIB:.1f} GiB free"
        yield "ok", f"{card.name}, sm_{card.arch}, driver {card.driver}, {memory}"
        if card.free_bytes < NEEDED_BYTES:
            yield "problem", f"serving a canary beside its control takes {NEEDED_BYTES / GIB:.0f} GiB"
        if card.unified:
            yield "warning", "it shares the host's memory: servers boot one at a time, and stop if that runs low"
    try:
        import torch
    except Exception as error:
        yield "problem", f"torch does not import: {describe(error)}"
        return
    built_for = (getattr(torch._C, "_cuda_getArchFlags", str)() or "").split()
    for card in {card.arch: card for card in cards}.values():
        yield from check_torch(card, torch.version.cuda, built_for)
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        yield "problem", "Triton needs a C compiler, and there is none"


def _check_hami(variables: Mapping[str, str]) -> Iterator[Remark]:
    for name, limit in variables.items():
        if name.startswith("CUDA_DEVICE_MEMORY_LIMIT"):
            found = re.fullmatch(r"(\d+)([kmg]?)", limit.strip().lower())
            size = int(found[1]) * 1024 ** " kmg".index(found[2] or " ") if found else 0
            if size < NEEDED_BYTES:
                yield "problem", f"HAMi's {name} is {limit!r}: set a real limit, such as 24000m"
            else:
                yield "ok", f"HAMi limits the card to {limit}"


def _check_vllm() -> Iterator[Remark]:
    try:
        yield "ok", f"vLLM {metadata.version('vllm')}"
    except metadata.PackageNotFoundError:
        yield "warning", "vLLM is not installed in this environment"


def main(options: Namespace) -> int:
    recipe, cards = load_recipe(options.recipe) if options.recipe else None, visible_cards()
    variables = {**os.environ, **dict(recipe.environment if recipe else ())}
    remarks = [*_check_cards(cards), *_check_vllm(), *_check_hami(variables)]
    if recipe:
        found = list(mistakes(recipe, cards)) or [("ok", "no mistake found")]
        remarks += [(level, f"{recipe.name}: {text}") for level, text in found]
    for level, text in remarks:
        print(scrub(f"{level:8} {text}"))
    return 1 if any(level == "problem" for level, _ in remarks) else 0
