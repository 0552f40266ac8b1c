"""The opt-in vLLM backend over `reference_kernels`. docs/backend.md says how to use it.

vLLM loads this module in each of its processes wherever the suite is installed, so it imports nothing until asked to.
"""

import os
from contextlib import suppress

SWITCH = "TQCONF_BACKEND"
RAY_COPIES = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"  # the further variables that vLLM gives to engines which Ray starts


def _allow_rust_frontend() -> None:
    """vLLM chooses its Python frontend beside any plugin that is not on this list. This one touches only workers."""
    with suppress(ImportError, AttributeError):  # other releases have no such list
        from vllm.entrypoints.launchers import frontend_selection

        frontend_selection._FRONTEND_NEUTRAL_GENERAL_PLUGINS |= {("turboquant-conformance", "tqconf_backend")}


def register() -> None:
    """vLLM's plugin hook."""
    if os.environ.get("VLLM_USE_RUST_FRONTEND", "").strip().lower() == "auto":
        _allow_rust_frontend()
    switch = os.environ.get(SWITCH, "")
    if switch in ("", "0"):
        return
    if switch != "1":
        raise RuntimeError(f"{SWITCH} must be 0 or 1, not {switch!r}")
    os.environ[RAY_COPIES] = ",".join(sorted({SWITCH, *os.environ.get(RAY_COPIES, "").split(",")} - {""}))
    try:
        from reference_backend.attention import take_over

        take_over()
    except ImportError as error:
        raise RuntimeError(
            f"the reference backend does not fit this vLLM ({error}): it is for 0.35.0 and 0.36.0. Unset {SWITCH}"
        ) from None
