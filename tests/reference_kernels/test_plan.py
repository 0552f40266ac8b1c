from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reference_kernels.plan import SEGMENT, SHORT_CHUNK, plan_prefill


def plan(counts, lengths, segment=SEGMENT):
    return plan_prefill([0, *accumulate(counts)], lengths, segment)


def test_batch_without_a_prompt_has_no_plan():
    assert plan([1, 4, SHORT_CHUNK], [100_000, 50, 200]) is None


def test_short_first_chunk_is_a_prompt():
    assert plan([1, 4, 4], [1, 5, 4]).decodes == 2


def test_decodes_before_a_prompt_add_no_pass():
    found = plan([1] * 200 + [4] * 55 + [2000], [100_000] * 255 + [2000])

    assert (found.decodes, found.decode_tokens, found.max_decode_len) == (255, 420, 4)
    assert [one.requests for one in found.passes] == [range(255, 256)]


def test_short_prompts_share_their_passes():
    assert len(plan([130] * 256, [130] * 256).passes) == 256 * 256 // SEGMENT


@given(st.lists(st.tuples(st.integers(0, 400), st.integers(0, 3000)), max_size=12), st.sampled_from([128, 384, 1024]))
def test_passes_cover_each_context_once_in_order_and_fit_a_segment(others, segment):
    requests = [(1, 9), (SHORT_CHUNK + 1, 0), *others]
    counts, lengths = [new for new, _ in requests], [new + cached for new, cached in requests]

    found = plan(counts, lengths, segment)

    covered = [0] * len(requests)
    for one in found.passes:
        for request in one.requests:
            assert one.start == covered[request]
            assert one.max_query_len >= counts[request]
            covered[request] += one.span
    assert found.decodes == 1
    assert covered[0] == 0
    assert all(tokens >= length for tokens, length in zip(covered[1:], lengths[1:], strict=True))
    assert found.unpacked_tokens <= segment


@pytest.mark.parametrize("segment", [0, 200])
def test_segment_that_would_cut_a_tile_is_refused(segment):
    with pytest.raises(ValueError, match="multiple of 128"):
        plan([200], [200], segment)
