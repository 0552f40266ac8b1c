"""How much memory a long prompt takes that the build's planner did not count."""

from dataclasses import replace

from tqconf.attention.drivers import Drivers
from tqconf.machine.gpus import GIB
from tqconf.outcomes.measurements import note
from tqconf.spec.attention import EngineConfig, Layer

from .shared_checks import memory_of_long_chunks


def unplanned_memory(drivers: Drivers, real: Layer, layers: int, context: int, flags: tuple[str, ...] = ()) -> float:
    """Measure one and two small layers, and scale their bytes to a model's layers at its longest context."""
    small = Layer(real.preset, query_heads=2, kv_heads=1, dtype=real.dtype)
    config = EngineConfig(small, max_context=max(context, 1024), max_chunk=256, cache_tokens=2048, flags=flags)

    def uncounted_bytes(layers: int) -> float:
        engine = drivers.engine(replace(config, layers=layers))
        counted = engine.profiled_memory()
        first, growth = memory_of_long_chunks(engine)
        return (first + growth * context - counted) * real.kv_heads * real.head_size / small.head_size

    one, two = uncounted_bytes(layers=1), uncounted_bytes(layers=2)
    note("GiB for each further layer", round((two - one) / GIB, 3))
    return one + (layers - 1) * max(two - one, 0)
