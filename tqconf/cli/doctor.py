"""`tqconf doctor [RECIPE]`. It uses a GPU only if that has room for a run, so it is safe beside a running server."""

import os
import re
import shlex
import shutil
import sysconfig
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from reference_kernels.formats import PRESETS
from tqconf.outcomes.errors import HarnessError, describe
from tqconf.text.bad_input import BadInput
from tqconf.machine.gpus import GIB, Gpu, uuids_fastest_first, visible_gpus
from tqconf.servers.containers import starts_container
from tqconf.servers.engines.base import Recipe, Remark
from tqconf.recipes.hami import NEEDED_BYTES, check_hami
from tqconf.recipes.launch_files.launch import Launch
from tqconf.recipes.recipe_files import read_launch
from tqconf.spec.catalog import faults
from tqconf.subjects.first_calls import first_calls

OLDEST_DRIVER = {"12": 525, "13": 580}  # by CUDA's major version


def check_torch(gpu: Gpu, cuda: str | None, built_for: list[str]) -> Iterator[Remark]:
    """Check that torch fits the GPU and its driver. Code for sm_80 runs on sm_86, and PTX on anything later."""
    if not cuda:
        yield "problem", "torch is built without CUDA"
        return
    built = [(kind, int(arch)) for kind, arch in re.findall(r"(sm|compute)_(\d+)", " ".join(built_for))]
    if any(kind == "sm" and arch // 10 == gpu.arch // 10 and arch <= gpu.arch for kind, arch in built):
        yield "ok", f"torch has kernels for sm_{gpu.arch}, with CUDA {cuda}"
    elif any(kind == "compute" and arch <= gpu.arch for kind, arch in built):
        yield "warning", f"torch has only PTX for sm_{gpu.arch}, which the driver compiles at first use"
    else:
        yield "problem", f"torch has no kernels for sm_{gpu.arch}, only for {' '.join(built_for)}"
    if int(gpu.driver.split(".")[0]) < (oldest := OLDEST_DRIVER.get(cuda.split(".")[0], 0)):
        yield "problem", f"driver mismatch: CUDA {cuda} needs driver {oldest} or later, and this is {gpu.driver}"


def _check_gpus(gpus: list[Gpu]) -> Iterator[Remark]:
    if not gpus:
        yield "warning", "this machine shows no GPU, so cases can only be emulated, with --tq-device=cpu"
        return
    for gpu in gpus:
        memory = f"{gpu.free_bytes / GIB:.1f} of {gpu.total_bytes / GIB:.1f} GiB free"
        yield "ok", f"{gpu.name}, sm_{gpu.arch}, driver {gpu.driver}, {memory}"
        if gpu.free_bytes < NEEDED_BYTES:
            yield "problem", f"serving a canary beside its control takes {NEEDED_BYTES / GIB:.0f} GiB"
        if gpu.unified:
            yield "warning", "it shares the host's memory: servers boot one at a time, and stop if that runs low"
    try:
        uuids_fastest_first()
    except HarnessError as error:
        yield "problem", str(error)
    try:
        import torch
    except Exception as error:
        yield "problem", f"torch does not import: {describe(error)}"
        return
    built_for = (getattr(torch._C, "_cuda_getArchFlags", str)() or "").split()
    for gpu in {gpu.arch: gpu for gpu in sorted(gpus, key=lambda gpu: gpu.free_bytes)}.values():  # the emptiest
        yield from check_torch(gpu, torch.version.cuda, built_for)
        yield from _check_first_calls(gpu)


def _check_first_calls(gpu: Gpu) -> Iterator[Remark]:
    if gpu.free_bytes < NEEDED_BYTES:  # a CUDA context might take the memory that a running server is about to need
        yield "warning", f"no kernel was tried on {gpu.name}: free its memory, and run this again"
        return
    for call in first_calls(gpu, with_vllm=bool(find_spec("vllm"))):
        if call.outcome == "works":
            yield "ok", f"a call of {call.library} works on {gpu.name}"
        elif call.outcome == "unfinished":
            yield "warning", f"{call.library} was not judged on {gpu.name}: {call.why}"
        elif call.outcome != "absent":
            yield "problem", f"a call of {call.library} fails on {gpu.name}: {call.why}"


def _what_triton_lacks() -> Iterator[str]:
    """On a GPU, Triton builds a small C module for Python. Emulation needs none."""
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        yield f"Triton needs a C compiler, and finds no {' or '.join(compilers)}: install gcc, or name one in CC"
    folders = [sysconfig.get_path("include", "posix_prefix")]
    folders += [folder for name in ("CPATH", "C_INCLUDE_PATH") for folder in os.environ.get(name, "").split(os.pathsep)]
    if not any(Path(folder, "Python.h").exists() for folder in folders if folder):
        package = f"python{sysconfig.get_python_version()}-dev"
        yield f"Triton needs Python.h, which is not in {folders[0]}: install Python's headers, such as {package}"


def _check_vllm() -> Iterator[Remark]:
    try:
        yield "ok", f"vLLM {metadata.version('vllm')}"
    except metadata.PackageNotFoundError:
        yield "warning", "vLLM is not installed in this environment"


def check_recipe(recipe: Recipe, gpus: list[Gpu]) -> Iterator[Remark]:
    model = str(recipe.model)
    if model.startswith(("/", ".")) and not starts_container(recipe.launch) and not Path(model).exists():
        yield "problem", f"there is no model at {model}"
    if recipe.settings.cache is None and (unknown := recipe.engine.unknown_flags(recipe)):
        yield "warning", f"its cache type is not known: no known flag sets one, but {', '.join(unknown)} might"
    elif recipe.settings.cache is None:
        yield "problem", "it does not ask for a quantized cache"
    yield from recipe.engine.lint(recipe)
    yield from recipe.engine.lint_on(recipe, gpus)


def check_conditions(recipe: Recipe, gpus: list[Gpu]) -> Iterator[Remark]:
    """Name TurboQuant's known faults that the recipe can reach. Only a run can tell whether a build has them."""
    met = {name for name, is_met in recipe.engine.conditions(recipe).items() if is_met}
    targets = {None, *(f"sm{gpu.arch}" for gpu in gpus)}
    reached: dict[tuple[str, ...], list[str]] = {}
    for fault in faults().values() if recipe.settings.cache in PRESETS else ():
        is_possible = fault.can_be_in(recipe.engine.owned_by) and (fault.target in targets or not gpus)
        if is_possible and not fault.any_cache and fault.only_with and met.issuperset(fault.only_with):
            reached.setdefault(fault.only_with, []).append(fault.slug + (f" on {fault.target}" if fault.target else ""))
    for conditions in sorted(reached, key=len, reverse=True):
        yield "warning", f"with {' and '.join(conditions)}, it can reach {', '.join(reached[conditions])}"


def check_launch(launch: Launch, gpus: list[Gpu], check_command: str) -> Iterator[Remark]:
    recipe = launch.recipe
    if recipe.canary:
        recipe = recipe.engine.on_canary(recipe)
    yield "ok", _summary(launch)
    yield from (("warning", note) for note in launch.notes)
    yield from (("warning", question.found) for question in launch.open_questions)
    if launch.setup:
        yield "warning", f"these run before the server, and may change its build: {'; '.join(launch.setup)}"
    is_run_here = launch.format in ("script", "recipe")
    if recipe.launch and is_run_here and not shutil.which(recipe.launch[0]):
        yield "problem", f"{recipe.launch[0]} is not an installed program"
    mistakes = list(check_recipe(replace(recipe, environment=tuple(launch.variables.items())), gpus))
    risks = list(check_conditions(recipe, gpus))
    yield from mistakes + risks
    if risks:
        yield "warning", f"to learn whether your build has these known faults, run: {check_command}"
    elif not mistakes:
        yield "ok", "no mistake found"


def _summary(launch: Launch) -> str:
    settings = launch.recipe.settings
    parts = [
        launch.recipe.arguments[0],
        f"cache {settings.cache}" if settings.cache else None,
        f"{settings.speculation} speculation" if settings.speculation else "no speculation",
        f"{settings.gpus} GPUs" if settings.gpus > 1 else None,
        f"in the image {launch.image}" if launch.image else None,
    ]
    return "read as " + ", ".join(filter(None, parts))


def check_machine() -> tuple[list[Gpu], list[Remark]]:
    """Return the GPUs, and the remarks on them and on the installed build."""
    try:
        gpus = visible_gpus()
    except HarnessError as error:
        return [], [("problem", str(error)), *_check_vllm()]
    lacking: list[Remark] = [("problem" if gpus else "warning", text) for text in _what_triton_lacks()]
    return gpus, [*_check_gpus(gpus), *lacking, *_check_vllm()]


def as_text(remarks: list[Remark]) -> str:
    return "".join(f"{level:8} {text}\n" for level, text in remarks)


def main(options: Namespace) -> int:
    if options.service and not options.recipe:
        raise BadInput("--service goes with a file")
    launch = read_launch(options.recipe, options.service) if options.recipe else None
    gpus, remarks = check_machine()
    remarks += check_hami({**os.environ, **(launch.variables if launch else {})})
    if launch:
        command = ["tqconf", "check", options.recipe, *(["--service", options.service] if options.service else [])]
        found = check_launch(launch, gpus, shlex.join(command))
        remarks += [(level, f"{launch.recipe.name}: {text}") for level, text in found]
    print(as_text(remarks), end="")
    return 1 if any(level == "problem" for level, _ in remarks) else 0
