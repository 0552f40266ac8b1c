"""The table of cache types, `fixtures/cache-types.yaml`."""

from dataclasses import dataclass
from functools import cache

from reference_kernels.formats import PRESETS
from tqconf.spec.catalog import load_fixture

UNQUANTIZED_BITS = 16
GGML_ROW_ELEMENTS = 128


@dataclass(frozen=True)
class CacheType:
    name: str
    flags: str
    key_bits: int
    value_bits: int
    is_remedy: bool = False
    small_model_loss: float | None = None

    @property
    def bits(self) -> float:
        return (self.key_bits + self.value_bits) / 2

    @property
    def is_quantized(self) -> bool:
        return self.bits < UNQUANTIZED_BITS


@cache
def cache_types(engine: str | None) -> list[CacheType]:
    """Return an engine's usual types, from the finest to the coarsest."""
    return [CacheType(name, **fields) for name, fields in load_fixture("cache-types").get(engine, {}).items()]


@cache
def ggml_row_bytes() -> dict[str, list[int]]:
    return dict(load_fixture("cache-types")["ggml_row_bytes"])


def vllm_cache_type(name: str | None) -> CacheType | None:
    """Return the entry for one of vLLM's types. A variety, such as fp8_e5m2, has the entry of its family."""
    families = [one for one in cache_types("vllm") if (name or "auto").startswith(one.name)]
    return max(families, key=lambda one: len(one.name), default=None)


def vllm_cache_dtype(name: str | None) -> str:
    """Return the value of --kv-cache-dtype. The suite names TurboQuant's presets without their prefix."""
    return f"turboquant_{name}" if name in PRESETS else name or "auto"
