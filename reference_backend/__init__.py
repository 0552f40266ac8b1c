"""The opt-in vLLM backend over `reference_kernels`. docs/backend.md says how to use it.

vLLM loads this module in each of its processes wherever the suite is installed, so it imports nothing until asked to.
"""

import os

SWITCH = "TQCONF_BACKEND"


def register() -> None:
    """vLLM's plugin hook."""
    switch = os.environ.get(SWITCH, "")
    if switch in ("", "0"):
        return
    if switch != "1":
        raise RuntimeError(f"{SWITCH} must be 0 or 1, not {switch!r}")
    try:
        from reference_backend.attention import take_over

        take_over()
    except ImportError as error:
        raise RuntimeError(
            f"the reference backend does not fit this vLLM ({error}): it is written for 0.35.0. Unset {SWITCH}"
        ) from None
