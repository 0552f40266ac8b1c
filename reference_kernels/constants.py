"""What the attention kernels are compiled for."""

from typing import NamedTuple


class Constants(NamedTuple):
    """One layer and its cache. Kernels read the cache as uint16, which is also the unit of strides and offsets."""

    head_size: int
    width: int  # the columns in which a head is held
    kv_heads: int
    group: int  # query heads for each KV head
    soft_cap: float | None
    window: int | None
    key_bits: int
    value_bits: int
    levels: tuple[int, ...] | None  # see `tables.level_bytes`
    page_size: int
    token_stride: int
    head_stride: int
    norm_at: int
    values_at: int
    step_at: int
    minimum_at: int
    overlap: bool  # whether a kernel is launched while the one before it still runs
