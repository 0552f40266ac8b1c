"""TurboQuant: when the longest request of a batch is a fresh prompt, the others lose their cached context.

The backend takes `max_query_len == max_seq_len` to mean that no request has anything cached. That equation also holds
when one fresh prompt is at least as long as each other request with its context.
"""

from tqconf.scripts.parts.config import engine_config
from tqconf.scripts.parts.layer import OneLayer
from tqconf.scripts.parts.positions import positions_seen
from tqconf.scripts.parts.verdict import control, judge


def test_chunk_beside_a_longer_prompt_reads_its_cached_prefix() -> None:
    layer = OneLayer(engine_config("turboquant_4bit_nc"))
    layer.step(range(24), range(24))
    chunk, decode, prompt = range(24, 28), range(24, 25), range(32)
    control(positions_seen("4 tokens after 24 cached ones, alone", layer.step(chunk), chunk))

    with_a_decode = layer.step(decode, chunk, prompt)[1:5]
    with_a_prompt = layer.step(chunk, prompt)[:4]

    judge(
        positions_seen("The same, in a batch with a fresh prompt of 32", with_a_prompt, chunk),
        positions_seen("The same, in a batch with that prompt and a decode", with_a_decode, chunk),
    )
