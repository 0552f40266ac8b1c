"""The steps that the cases of a whole build share with those of one deployment."""

from collections.abc import Sequence
from dataclasses import replace

from tqconf.attention.checks.steps import assert_matches_oracle, assert_replay_matches_oracle
from tqconf.attention.drivers import Drivers
from tqconf.attention.engine_driver import EngineDriver
from tqconf.outcomes.errors import Inconclusive, Violation
from tqconf.spec.attention import EngineConfig

LONG_CHUNK = 129  # the shortest that vLLM serves from a dequantized copy of the context


def assert_serves_request(engine: EngineDriver, steps: Sequence[int], cached: int = 0) -> None:
    """Take one request through steps with so many new tokens each."""
    engine.prefill(lengths=[cached])
    for new in steps:
        assert_matches_oracle(engine.step(new_tokens=[new]))


def assert_replay_reads_the_context(engine: EngineDriver, lengths: Sequence[int]) -> None:
    """Capture a graph for as many requests as there are lengths, and replay their decode or verify step."""
    engine.capture(requests=[len(lengths)])
    engine.prefill(lengths)
    assert_replay_matches_oracle(engine, [engine.config.decode_len] * len(lengths))


def assert_replay_follows_the_batch(engine: EngineDriver) -> None:
    """Replay up to three requests, and then fewer, with other lengths and blocks."""
    lengths = [15, 2, 6][: engine.config.max_requests]
    new = engine.config.decode_len
    engine.capture(requests=list({len(lengths), 1}))
    engine.prefill(lengths)

    assert_replay_matches_oracle(engine, [new] * len(lengths))
    engine.reject(len(lengths) - 1, new - 1)
    engine.finish(0)
    if not engine.requests:
        engine.prefill(lengths=[5])
    assert_replay_matches_oracle(engine, [new] * len(engine.requests))  # in other rows, and two are padded to three
    if len(engine.requests) == 2:
        assert_replay_matches_oracle(engine, [new, 0])
        assert_matches_oracle(engine.step(new_tokens=[1, new + 2]))  # only a graph for mixed batches takes this


def assert_ignores_host_lengths(engine: EngineDriver, prompts: Sequence[int], host_slack: int) -> None:
    """Run a verify step beside a prompt of each size, where 0 is none, while the host's lengths are too long."""
    engine.prefill(lengths=[11, 0])
    for prompt in prompts:
        assert_matches_oracle(engine.step(new_tokens=[engine.config.decode_len, prompt], host_slack=host_slack))


def assert_serves_largest_batch(engine: EngineDriver) -> None:
    """Let the most requests decode: first by themselves, and then beside a prompt, which runs them without a graph."""
    requests = engine.config.max_requests
    engine.prefill(lengths=[3] * requests)

    assert_matches_oracle(engine.step(new_tokens=[1] * requests))
    assert_matches_oracle(engine.step(new_tokens=[1] * (requests - 1) + [engine.config.decode_len + 1]))


def assert_serves_longest_context(engine: EngineDriver) -> None:
    """End the longest context with a long chunk, or with as much of one as the engine's limits allow."""
    config = engine.config
    chunk = min(LONG_CHUNK, config.step_tokens, config.max_context // 2 + 1)
    assert_serves_request(engine, [chunk], cached=config.max_context - chunk)


def assert_workspace_holds_longest_context(drivers: Drivers, config: EngineConfig, captured_requests: int) -> None:
    """Rehearse the long chunk that ends the longest context, with the engine's real heads and limits.

    A build may need what a rehearsal does not compute. So a crash counts only if a short context has none.
    """
    config = replace(config, cache_tokens=config.layer.page_size)
    chunk = min(LONG_CHUNK, config.step_tokens, config.max_context - 1)
    try:
        drivers.engine(config).rehearse_chunk(config.max_context - chunk, chunk, captured_requests)
    except Violation as violation:
        if violation.symptom.startswith("workspace") or drivers.device.type != "cpu":
            raise
        try:
            drivers.engine(config).rehearse_chunk(1, chunk, captured_requests)
        except Violation:
            raise Inconclusive(f"a step fails if its kernels are skipped, so run this on a GPU: {violation}") from None
        raise


def assert_layers_stay_apart(drivers: Drivers, config: EngineConfig, chunk: int) -> None:
    """Take three layers through each kind of step. Two share their metadata, and the third has other blocks.

    All three share the step's forward context and the workspace, and each has its own queries, keys and values.
    """
    engine = drivers.engine(replace(config, layers=3, groups=2, cache_tokens=1024))
    engine.capture(requests=[1])

    assert_serves_request(engine, steps=[5, chunk, 2, 1])
    assert_replay_matches_oracle(engine, [config.decode_len])
    if config.max_requests > 1:
        engine.finish(0)
        engine.prefill(lengths=[9, 0])
        for new_tokens in ([2, 3], [1, 2]):  # a first chunk beside a later one, and a decode beside a chunk
            assert_matches_oracle(engine.step(new_tokens))


def assert_keeps_precision(drivers: Drivers, config: EngineConfig, chunk: int) -> None:
    """Take scores that share a large offset through a first chunk, a decode, and a short and a long continuation."""
    engine = drivers.engine(config, offset=True)

    assert_serves_request(engine, steps=[37, 1, 3, chunk])


def memory_of_long_chunks(engine: EngineDriver) -> tuple[int, float]:
    """Return the bytes that the first long chunk takes, and those that a later one holds for each cached token."""
    short, long = 256, 512
    engine.prefill(lengths=[16, short, long])
    first = engine.step_memory([LONG_CHUNK, 0, 0])  # what is allocated once would hide the growth
    on_short = engine.step_memory([0, LONG_CHUNK, 0])
    on_long = engine.step_memory([0, 0, LONG_CHUNK])
    return first.peak, (on_long.peak - on_short.peak) / (long - short)
