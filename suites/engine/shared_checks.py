"""The steps that the cases of a whole build share with those of one deployment."""

from tqconf.attention.engine_driver import EngineDriver

LONG_CHUNK = 129  # the shortest that vLLM serves from a dequantized copy of the context


def memory_of_long_chunks(engine: EngineDriver) -> tuple[int, float]:
    """Return the bytes that the first long chunk takes, and those that a later one holds for each cached token."""
    short, long = 256, 512
    engine.prefill(lengths=[16, short, long])
    first = engine.step_memory([LONG_CHUNK, 0, 0])  # what is allocated once would hide the growth
    on_short = engine.step_memory([0, LONG_CHUNK, 0])
    on_long = engine.step_memory([0, 0, LONG_CHUNK])
    return first.peak, (on_long.peak - on_short.peak) / (long - short)
