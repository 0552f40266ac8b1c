"""One adapter for each implementation under test."""

import os
import sys
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from tqconf.outcomes import HarnessError, describe
from tqconf.target import Target, is_ggml

if TYPE_CHECKING:
    from tqconf.subjects.api import Subject

USER_ENVIRONMENT = dict(os.environ)  # before this process's own settings; servers get this
_BUILT_IN = {"reference": "tqconf.subjects.reference:Reference", "vllm": "tqconf.subjects.vllm:Vllm"}


def cannot_run(target: Target, need: str) -> str | None:
    """Why this subject on this device has no such feature, or None if it has."""
    if target.subject == "server":
        return "only requests reach this server's build" if need in ("kernels", "engine") else None
    if need == "gpu":
        return None if target.card else "needs a GPU"
    if target.subject not in _BUILT_IN and need in ("engine", "e2e"):
        return "the subject has only kernels"
    if need == "vllm-slots" and own_presets(target):
        return "the subject has a layout of its own"
    if is_ggml(target.subject) and need in ("pages", "triton"):
        return "ggml has neither pages nor Triton kernels"
    if target.subject == "reference" and need in ("planner", "server"):
        return f"the reference has no {need}"
    if target.subject == "vllm" and need in ("e2e", "server") and not target.card:
        return "serving with vLLM needs a GPU"
    return None


def _prepare_process(target: Target, compile_only: bool) -> None:
    """Fix the device and Triton's mode. Neither can change once Triton is imported."""
    interpret = "0" if target.card or compile_only else "1"
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET", "0") != interpret:
        raise HarnessError("Triton was imported before the suite could choose its mode: disable what imports it")
    os.environ["TRITON_INTERPRET"] = interpret
    os.environ.update(target.card.environment() if target.card else {"CUDA_VISIBLE_DEVICES": ""})
    import torch

    torch.set_grad_enabled(False)
    torch.set_num_threads(1)  # cases are small; `-n` is what uses more cores
    if is_ggml(target.subject):
        return
    if target.card:
        if not torch.cuda.is_available():
            raise HarnessError(f"torch {torch.__version__} cannot use {target.card.name}")
    elif compile_only:
        import_module("tqconf.emulation.compiler").install(target.arch)
    else:
        import_module("tqconf.emulation.interpreter").install()


@cache
def _load(target: Target, compile_only: bool) -> "Subject | HarnessError":
    other = "tqconf.subjects.ggml.kernels:Ggml" if is_ggml(target.subject) else "tqconf.subjects.external:External"
    module, name = _BUILT_IN.get(target.subject, other).split(":")
    try:
        _prepare_process(target, compile_only)
        subject: Subject = getattr(import_module(module), name)(target)
    except HarnessError as error:
        return error
    except Exception as error:
        return HarnessError(f"cannot load the subject {target.subject}: {describe(error)}")
    return subject


def load_subject(target: Target, *, compile_only: bool = False) -> "Subject":
    """The one subject of this process. A failed load is not tried again."""
    subject = _load(target, compile_only)
    if isinstance(subject, HarnessError):
        raise subject
    return subject


def own_presets(target: Target) -> tuple[str, ...]:
    """Those of a subject whose layout is not vLLM's. One that does not load has none, and its cases say why."""
    if target.subject in (*_BUILT_IN, "server"):
        return ()
    return tuple(getattr(_load(target, False), "presets", ()))
