"""One adapter for each kind of implementation under test, and the loading of it."""

import gc
import os
import sys
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from tqconf.outcomes.errors import HarnessError, describe
from tqconf.outcomes.watchdog import deadline
from tqconf.spec.needs import Need
from tqconf.spec.target import Target

if TYPE_CHECKING:
    from tqconf.spec.attention import Subject

GARBAGE_THRESHOLD = 30_000  # objects. With Python's 700, a third of the time to import vLLM goes into collections.


def prepare_process(target: Target, compile_only: bool) -> None:
    """Fix the device and Triton's mode. Neither can change once Triton is imported."""
    interpret = "0" if target.gpu or compile_only else "1"
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET", "0") != interpret:
        raise HarnessError("Triton was imported before the suite could choose its mode: disable what imports it")
    os.environ["TRITON_INTERPRET"] = interpret
    os.environ.update(target.gpu.environment() if target.gpu else {"CUDA_VISIBLE_DEVICES": ""})
    if not target.gpu:  # on a GPU, garbage could hold memory that a case needs
        gc.set_threshold(GARBAGE_THRESHOLD)
    import torch

    torch.set_grad_enabled(False)
    torch.set_num_threads(1)  # cases are small; `-n` is what uses more cores
    if target.emulated and compile_only:
        import_module("tqconf.emulation.compiler").install(target.arch)
    elif target.emulated:
        import_module("tqconf.emulation.interpreter").install()
    elif target.gpu and target.kind.uses_torch and not torch.cuda.is_available():
        raise HarnessError(f"torch {torch.__version__} cannot use {target.gpu.name}: `tqconf doctor` says why")


@cache
def _load(target: Target, compile_only: bool) -> "Subject | HarnessError":
    module, name = str(target.kind.adapter).split(":")
    try:
        with deadline():
            prepare_process(target, compile_only)
            subject: Subject = getattr(import_module(f"{__name__}.{module}"), name)(target)
    except HarnessError as error:
        return error
    except (Exception, SystemExit) as error:
        return HarnessError(f"cannot load the subject {target.subject}: {describe(error)}")
    return subject


def load_subject(target: Target, *, compile_only: bool = False) -> "Subject":
    """Return the one subject of this process. A failed load is not tried again."""
    subject = _load(target, compile_only)
    if isinstance(subject, HarnessError):
        raise subject
    return subject


def own_presets(target: Target) -> tuple[str, ...]:
    """Return the presets of a subject with a layout of its own. One that does not load has none: its cases say why."""
    only_kernels = Need.KERNELS in target.kind.meets and Need.ENGINE not in target.kind.meets
    return getattr(_load(target, False), "presets", ()) if only_kernels else ()


def needs_met_by(target: Target) -> set[Need]:
    with_gpu = target.kind.meets_with_gpu if target.gpu else set()
    return target.kind.meets | with_gpu | (set() if own_presets(target) else {Need.VLLM_SLOTS})
