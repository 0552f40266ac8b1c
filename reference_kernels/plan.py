"""The host's share of a prefill: which requests are prompts, and which part of their contexts each launch takes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

SHORT_CHUNK = 128  # new tokens. For no more than these, it does not pay to unpack the context beforehand.
SEGMENT = 16384  # tokens that are unpacked at a time
PADDING = 128  # a segment is a multiple of this, and this is a multiple of the keys in any tile


@dataclass(frozen=True)
class Pass:
    """Consecutive requests that share the scratch memory, each with `span` tokens of its context from `start` on."""

    requests: range
    max_query_len: int
    start: int
    span: int


@dataclass(frozen=True)
class Plan:
    """How a batch is shared out. The decode kernels take the requests before the first prompt, and passes the rest."""

    decodes: int
    decode_tokens: int
    max_decode_len: int
    passes: tuple[Pass, ...]

    @property
    def unpacked_tokens(self) -> int:
        """The most tokens that are unpacked at one time."""
        return max(len(one.requests) * one.span for one in self.passes)


def _is_prompt(new_tokens: int, max_length: int) -> bool:
    """A first chunk is a prompt even if it is short, because prompts attend to exact keys and values."""
    return new_tokens > SHORT_CHUNK or 1 < new_tokens == max_length


def _groups(spans: Sequence[int], first: int, segment: int) -> Iterator[range]:
    """Group the requests from `first` on, so that a group is one request or fits a segment at its longest span."""
    longest = 0
    for request in range(first, len(spans)):
        longest = max(longest, spans[request])
        if request > first and (request + 1 - first) * longest > segment:
            yield range(first, request)
            first, longest = request, spans[request]
    yield range(first, len(spans))


def plan_prefill(query_starts: Sequence[int], max_lengths: Sequence[int], segment: int = SEGMENT) -> Plan | None:
    """Plan a batch from the host's figures, or return None if it has no prompt. Lengths need only be upper bounds.

    Any order of requests is right, but decodes are fastest before the first prompt. A plan holds for one batch, so a
    launch that a CUDA graph captures must go without.
    """
    if segment <= 0 or segment % PADDING:
        raise ValueError(f"a segment of {segment} tokens is not a positive multiple of {PADDING}")
    counts = [end - start for start, end in pairwise(query_starts)]
    decodes = next((request for request, count in enumerate(counts) if _is_prompt(count, max_lengths[request])), None)
    if decodes is None:
        return None

    spans = [math.ceil(length / PADDING) * PADDING for length in max_lengths[: len(counts)]]
    passes = []
    for group in _groups(spans, decodes, segment):
        longest = max(spans[request] for request in group)
        max_query_len = max(counts[request] for request in group)
        for start in range(0, longest, segment):
            passes.append(Pass(group, max_query_len, start, span=min(segment, longest - start)))
    return Plan(
        decodes=decodes,
        decode_tokens=query_starts[decodes],
        max_decode_len=max(counts[:decodes], default=0),
        passes=tuple(passes),
    )
