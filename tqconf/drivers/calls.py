"""Calling into a subject on either device."""

from collections.abc import Callable
from typing import TypeVar

import torch

from tqconf.outcomes import subject_code

T = TypeVar("T")


def call_subject(device: torch.device, work: Callable[[], T]) -> T:
    """Wait for the work too, since a GPU reports a kernel's error only then."""
    with subject_code():
        result = work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return result
