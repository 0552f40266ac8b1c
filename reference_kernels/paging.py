"""Where the tokens of a tile lie in the paged cache."""

import triton
import triton.language as tl

from reference_kernels.words import INTERPRETED

RUN = tl.constexpr(16)  # tokens that always share a page


@triton.jit
def load_pages(blocks: tl.tensor, start: int, end: int, LAYER: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """The page of each run of the tile at `start`. Runs beyond the end get the last page, so codes need no mask."""
    run = tl.minimum(tl.arange(0, TILE // RUN) + start // RUN, (end - 1) // RUN)
    return tl.load(blocks + run // (LAYER.page_size // RUN))


@triton.jit
def slots(cache: tl.tensor, pages: tl.tensor, start: int, page_stride: int, LAYER: tl.constexpr) -> tl.tensor:
    """[runs, RUN]: pointers to the slots of the tile at `start`."""
    run = (tl.arange(0, pages.shape[0]) + start // RUN) % (LAYER.page_size // RUN)
    first = cache + pages.to(tl.int64) * page_stride + run * (RUN * LAYER.token_stride)
    return first[:, None] + tl.arange(0, RUN)[None, :] * LAYER.token_stride


@triton.jit
def prefetch(at: tl.tensor, LAYER: tl.constexpr) -> None:
    """Start to bring slots into the L2 cache. Triton's own pipelining is slower, since slots are not aligned."""
    if not INTERPRETED:
        places = tl.reshape(at, (at.numel, 1)) + tl.arange(0, 4)[None, :] * LAYER.minimum_at // 3
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [places], tl.int32, is_pure=False, pack=1)


@triton.jit
def load_scalars(at: tl.tensor, live: tl.tensor) -> tl.tensor:
    """A float16 field of each slot, as float32."""
    return tl.load(at, mask=live, other=0).to(tl.float16, bitcast=True).to(tl.float32)
