"""Let an emulated build choose FlashInfer's attention backend, as it does for an fp8 or nvfp4 cache on a real GPU.

The backend's own code says what it supports and how large its pages are. None of its kernels is planned or run.
"""

import sys
from contextlib import suppress
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from vllm.utils import flashinfer


def _plain_metadata(builder: Any, common_prefix_len: int, common_attn_metadata: Any, **_: Any) -> Any:
    """Return what the symbolic model reads, under the names that the other backends have for it."""
    batch = common_attn_metadata
    return SimpleNamespace(
        query_start_loc=batch.query_start_loc, seq_lens=batch.seq_lens, block_table=batch.block_table_tensor
    )


@cache
def offer_flashinfer() -> None:
    """Do nothing if the build's environment lacks FlashInfer."""
    del sys.modules["flashinfer"]
    flashinfer.has_nvidia_artifactory = lambda: True  # which would ask the network
    with suppress(ImportError):
        backend = import_module("vllm.v1.attention.backends.flashinfer")
        backend.FlashInferMetadataBuilder.build = _plain_metadata
