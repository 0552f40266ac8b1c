"""What the cases ask only of decode, asked of verify steps and prompts: on a GPU if there is one.

Loading the subject fixes Triton's mode for good, so test_prefill.py runs these in their own process.
"""

import math
from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from tqconf.machine.gpus import choose_gpus
from tqconf.spec.target import Target
from tqconf.subjects import load_subject

GPU = next(iter(choose_gpus("auto", None)), None)
TARGET = Target("reference", GPU.arch if GPU else 120, GPU)
load_subject(TARGET)

from reference_kernels import oracle, prefill  # noqa: E402
from reference_kernels.decode import PagedAttention, Requests, workspace_floats  # noqa: E402
from reference_kernels.formats import FP16_MAX, PRESETS  # noqa: E402
from reference_kernels.plan import plan_prefill  # noqa: E402
from reference_kernels.prefill import SMALL_TILINGS, MixedAttention, Step, scratch_floats  # noqa: E402
from suites.kernels.shared_checks import OPTIONS  # noqa: E402
from suites.kernels.test_values import KINDS  # noqa: E402
from tqconf.attention.checks.output import deviation, expect  # noqa: E402
from tqconf.attention.inputs import Inputs  # noqa: E402
from tqconf.spec.attention import Layer  # noqa: E402

DEVICE = torch.device(TARGET.device)
LAYER = Layer(head_size=64, query_heads=2, kv_heads=1)


def draw(layer, cached, new):
    inputs = Inputs(layer, DEVICE, seed=cached + new)
    return inputs.queries(new), inputs.vectors(cached + new), inputs.vectors(cached + new)


def assert_attends(layer, batch, segment=128, host_slack=0, on_hopper=True, exact=False, splits=1):
    """Run requests of (queries, keys, values), with NaN in all memory that is not theirs, and check each."""
    fmt, page = layer.format, layer.page_size
    counts, lengths = [len(queries) for queries, _, _ in batch], [len(keys) for _, keys, _ in batch]
    pages = math.ceil(max(lengths) / page)
    table = torch.arange(len(batch) * pages, device=DEVICE).flip(0).view(len(batch), pages)
    cache = torch.full((table.numel(), page, layer.kv_heads, fmt.size), 0xFF, dtype=torch.uint8, device=DEVICE)
    contexts = [oracle.encode(keys, values, fmt) for _, keys, values in batch]
    for blocks, context in zip(table, contexts, strict=True):
        position = torch.arange(len(context), device=DEVICE)
        cache[blocks[position // page], position % page] = context

    starts = [0, *accumulate(counts)]
    requests = Requests(table.new_tensor(starts), table.new_tensor(lengths), table, max(counts))
    plan = plan_prefill(starts, [length + host_slack for length in lengths], segment)
    floats = workspace_floats(starts[-1], layer.query_heads, layer.head_size, splits)
    workspace = torch.full(
        (floats + scratch_floats(layer.kv_heads, layer.head_size, segment),), -1, device=DEVICE, dtype=torch.int32
    )
    queries = torch.cat([queries for queries, _, _ in batch])
    out = torch.full_like(queries, torch.nan)
    paged = PagedAttention(fmt, layer.scoring, DEVICE, layer.splits)
    paged.on_hopper &= on_hopper
    attention = MixedAttention(paged)
    new = [torch.cat([request[field][-len(request[0]) :] for request in batch]) for field in (1, 2) if exact]

    attention(Step(queries, *new), cache, requests, plan, workspace.view(torch.float32), out)

    for (asked, *raw), found, context in zip(batch, out.split(counts), contexts, strict=True):
        keys, values = oracle.decode(context, fmt)
        if exact:
            keys[-len(asked) :], values[-len(asked) :] = (vectors[-len(asked) :] for vectors in raw)
        deviation(found, expect(asked, keys, values, layer)).check()


@pytest.mark.parametrize("preset", PRESETS)
def test_prompts_attend_to_their_own_tokens_exactly(preset):
    layer = replace(LAYER, preset=preset, query_heads=2, kv_heads=2)

    assert_attends(layer, [draw(layer, 0, 5), draw(layer, 121, 130), draw(layer, 0, 20)], exact=True)


@pytest.mark.parametrize("window", [None, 40])
def test_chunk_whose_context_is_split(monkeypatch, window):
    """Some splits see nothing: of the first segment, of the last, or through the window."""
    monkeypatch.setattr(prefill, "SHORTEST_SPLIT", 64)
    layer = replace(LAYER, query_heads=1, window=window, splits=4)

    assert_attends(layer, [draw(layer, 0, 9), draw(layer, 450, 130)], segment=256, splits=4, exact=True)


@pytest.mark.parametrize("tokens", [3, 11, 22])
@pytest.mark.parametrize("preset", PRESETS)
def test_wide_verify_step(preset, tokens):
    """With an odd number of KV heads, slots start at every even address."""
    layer = replace(LAYER, preset=preset, query_heads=6, splits=2)

    assert_attends(layer, [draw(layer, 60, tokens), draw(layer, 7, 1)], splits=2)


@pytest.mark.parametrize("options", [*([name] for name in OPTIONS), list(OPTIONS)], ids="+".join)
def test_scoring_options(options):
    layer = replace(LAYER, query_heads=4, kv_heads=2, **{name: OPTIONS[name] for name in options})

    assert_attends(layer, [draw(layer, 70, 9), draw(layer, 70, 130)])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("preset", ["k8v4", "3bit_nc"])
def test_unusual_vectors(preset, kind):
    layer = Layer(preset, query_heads=1, kv_heads=1)
    queries, keys, values = draw(layer, 10, 130)
    queries, keys, values = KINDS[kind](queries[:2], keys, values)

    assert_attends(layer, [(queries.repeat(copies, 1, 1), keys, values) for copies in (9, 65)])


def test_inputs_beyond_float16_stay_finite():
    layer = replace(LAYER, dtype=torch.bfloat16)
    queries, keys, values = draw(layer, 0, 130)
    values[..., 5], values[..., 6] = -2 * FP16_MAX, 2 * FP16_MAX

    assert_attends(layer, [(queries[-new:] / 9000, 9000 * keys.sign(), values) for new in (9, 130)])


def test_huge_scores_do_not_overflow_the_weights():
    """From 2^24 on, float32 cannot hold a score less the weights' headroom."""
    layer = replace(LAYER, preset="k8v4", dtype=torch.bfloat16)
    queries, keys, values = draw(layer, 0, 130)

    assert_attends(layer, [(queries[-new:] * 2**24, keys, values) for new in (9, 130)])


def test_small_weights_count_beside_a_large_one():
    """The first token takes nearly all the weight and has no value. Each other weight is below half of 2^-24."""
    layer = replace(LAYER, preset="k8v4", scale=1.0)
    queries, keys, values = (torch.zeros_like(x) for x in draw(layer, 0, 130))
    queries[..., 0], keys[0, :, 0], values[1:] = 1, 18, 1000

    assert_attends(layer, [(queries, keys, values)])


@pytest.mark.parametrize(
    ("preset", "head_size"), [("4bit_nc", 96), ("3bit_nc", 80), ("k3v4_nc", 16), ("4bit_nc", 32), ("k8v4", 208)]
)
def test_unusual_head_size(preset, head_size):
    layer = Layer(preset, head_size, query_heads=1, kv_heads=1)

    assert_attends(layer, [draw(layer, 20, 17), draw(layer, 3, 130)])
    assert_attends(layer, [draw(layer, 0, 17)], exact=True)


@pytest.mark.parametrize("head_size", SMALL_TILINGS)
def test_tiles_of_a_gpu_with_little_shared_memory(head_size):
    layer = replace(LAYER, head_size=head_size, query_heads=3)

    assert_attends(layer, [draw(layer, 30, 12), draw(layer, 20, 130)], on_hopper=False)


@pytest.mark.parametrize("length", [255, 256, 257])
def test_context_that_ends_around_a_segments_edge(length):
    assert_attends(LAYER, [draw(LAYER, length - 129, 129)])


@pytest.mark.parametrize("host_slack", [0, 300])
def test_decodes_before_between_and_after_prompts(host_slack):
    layer = replace(LAYER, query_heads=2, kv_heads=2)
    requests = [(40, 1), (9, 4), (0, 140), (33, 1), (400, 129), (5, 3)]

    assert_attends(layer, [draw(layer, *request) for request in requests], segment=512, host_slack=host_slack)


def test_workspace_without_scratch_is_refused():
    attention = MixedAttention(PagedAttention(LAYER.format, LAYER.scoring, DEVICE))
    queries, _, _ = draw(LAYER, 0, 130)
    cache = torch.zeros(9, 16, 1, LAYER.format.size, dtype=torch.uint8, device=DEVICE)
    table = torch.arange(9, device=DEVICE)[None]
    requests = Requests(table.new_tensor([0, 130]), table.new_tensor([130]), table, 130)
    workspace = torch.empty(workspace_floats(130, 2, 64, 1), device=DEVICE)

    with pytest.raises(ValueError, match="too small"):
        attention(Step(queries), cache, requests, plan_prefill([0, 130], [130]), workspace, queries.clone())
