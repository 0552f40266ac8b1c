"""Is the cache quantized at all, and no worse than its preset says? Every other case would pass with TurboQuant off."""

import math
from collections.abc import Callable

from reference_kernels.formats import PRESETS
from tqconf.canaries.tasks import Task, copy_task
from tqconf.e2e.control_record import recorded
from tqconf.e2e.copying import assert_copies, one_by_one
from tqconf.e2e.logits import FEWEST_STEPS, TOP, Readout, decode_steps, read_canary
from tqconf.e2e.server_under_test import NoControl, ServerUnderTest
from tqconf.outcomes.errors import Inconclusive, Violation
from tqconf.outcomes.measurements import assert_at_least, assert_at_most, assert_within, note
from tqconf.plugin.markers import asks_control, judges_deployments, needs, requirement
from tqconf.plugin.state import Run
from tqconf.quality.comparison import MOST_OF_A_CACHE_TYPE, quality_of, record_reading
from tqconf.servers.engines.llama import KEYS, VALUES, LlamaServer
from tqconf.spec.cache_types import GGML_ROW_ELEMENTS, ggml_row_bytes, vllm_cache_type
from tqconf.spec.needs import Need

# 128 Gaussian elements span 5.2 deviations, and rounding to a step leaves step / sqrt(12).
VALUE_ERROR = {bits: 5.2 / (2**bits - 1) / math.sqrt(12) for bits in (3, 4)}
# Half of what 4 bits leave. An 8-bit float leaves 0.027, and bfloat16 logits add about 0.01.
LEAST_VALUE_ERROR = VALUE_ERROR[4] / 2
# The coarsest 8-bit type, e5m2, leaves 0.054. Its error and that of the logits add in squares.
MOST_ERROR_OF_8_BITS = 1.5 * math.hypot(0.054, 0.01)
TOKEN_RECORD_BYTES = 32  # at most, for a saved token's id, position and sequence


def asked_for(served: ServerUnderTest) -> str | None:
    """Return the type of cache that the recipe names. A running server is meant to have TurboQuant."""
    return None if isinstance(served.spec.source, str) else served.settings.cache


@recorded
def readout(served: ServerUnderTest, length: int, requests: int, seed: int) -> Readout:
    """Read the canary's logits. Where drafts hide them, ask for two tokens at a time, which leaves no room to draft."""
    tasks = [copy_task(length, 48, (seed, request)) for request in range(requests)]
    replies = assert_copies(served, *tasks, send=one_by_one(logprobs=TOP))
    if len(decode_steps(replies)) < 2 * FEWEST_STEPS:
        pairs = [
            Task([*task.prompt, *task.answer[:done]], task.answer[done : done + 2])
            for task in tasks
            for done in range(len(task.answer) - 1)
        ]
        replies = assert_copies(served, *pairs, send=one_by_one(cached=True, logprobs=TOP))
    return read_canary(served.canary, replies)


def readout_of_scores(server: ServerUnderTest, context: int, seed: int) -> Readout:
    """At this length the soft heads give the answer half their weight, so its logit follows their scores."""
    return readout(server, min(2000, context // 2), 1, seed)


@requirement("E2E-5")
@needs(Need.COMPLETIONS, Need.CANARY)
@judges_deployments
def test_turboquant_is_active(served: ServerUnderTest, seed: int) -> None:
    """The canary's logits show its values' error, with no control. So few tokens leave the soft heads no choice."""
    error = readout(served, 11, 8, seed).value_error

    note("KV cache", served.describe_cache_size())
    kind = vllm_cache_type(served.settings.cache) if served.settings.cache else None
    if (
        kind and kind.value_bits == 8 and asked_for(served)
    ):  # its error is lost in that of the logits, so the server's word has to do
        if (stated := served.connect().info().preset) != served.settings.cache:
            raise Violation("not-quantized", f"the server says that its cache is {stated or 'unquantized'}")
        assert_at_most("value error", error, MOST_ERROR_OF_8_BITS, "too-lossy")
        return
    assert_at_least("value error", error, LEAST_VALUE_ERROR, "not-quantized", "the values have more than 4 bits")
    if kind:  # halfway to twice the error, which is what one bit less gives
        assert_at_most("value error", error, 1.5 * VALUE_ERROR[kind.value_bits], "too-lossy")


@requirement("E2E-5")
@needs(Need.COMPLETIONS, Need.REAL_MODEL, Need.CACHE_EVIDENCE)
@asks_control(record_reading)
def test_real_model_has_a_quantized_cache(served: ServerUnderTest, run: Run) -> None:
    info = served.connect().info()
    note("KV cache", f"{info.cache_type or 'of unknown type'}, {served.describe_cache_size()}")
    if info.cache_type and info.preset not in (*PRESETS, asked_for(served) or ""):
        raise Violation("not-quantized", f"the server says that its cache is {info.cache_type}")
    if served.settings.cache is None and not isinstance(served.spec.source, str):
        raise Violation("not-quantized", "the recipe does not ask for a quantized cache")
    if info.preset and served.spec.control is None:
        return
    try:
        found = quality_of(served, run.text).whole.decode
    except NoControl:
        if info.preset:  # its word has to do
            return
        raise
    # 8 bits give 0.004 on a small model, and 4 bits 0.1; equal caches give 0.
    assert_at_least("divergence from the control", found.kl, 1e-5, "not-quantized", "it answers exactly as that does")
    assert_at_most("divergence from the control", found.kl_low, MOST_OF_A_CACHE_TYPE, "probabilities-differ")


@requirement("E2E-19")
@needs(Need.CANARY, Need.SLOT_FILES)
def test_cache_has_the_types_that_were_asked_for(served: ServerUnderTest, seed: int) -> None:
    """A saved slot holds the cache's own bytes, so its growth shows what every layer uses, whatever the log says."""
    names = [served.spec.recipe.flags.value(flag) or "f16" for flag in (KEYS, VALUES)]
    if unknown := [name for name in names if name not in ggml_row_bytes()]:
        raise Inconclusive(f"the suite does not know the size of {unknown[0]}")
    sizes = []
    for length in (16, 48):
        served.http_client().generate(copy_task(length, 1, seed).prompt, 1, id_slot=0)
        sizes.append(LlamaServer.first_slot(served.http_client().transport, "save"))

    per_token = (sizes[1]["n_written"] - sizes[0]["n_written"]) / (sizes[1]["n_saved"] - sizes[0]["n_saved"])

    what = f"bytes for a key and a value of {' and '.join(names)}:"
    rows = sum(served.canary.kv_heads_of(size) * size for size in served.canary.family.head_dims) // GGML_ROW_ELEMENTS
    least, most = (sum(pick(ggml_row_bytes()[name]) for name in names) for pick in (min, max))
    assert_at_most(what, per_token / rows, most + TOKEN_RECORD_BYTES / rows, "other-cache-type")
    assert_at_least(what, per_token / rows, least, "other-cache-type")


@requirement("E2E-11")
@needs(Need.COMPLETIONS, Need.CANARY, Need.CONTROL)
@asks_control(lambda case: readout_of_scores(case.control, case.served.context_length(), case.seed))
def test_scores_are_the_controls(served: ServerUnderTest, seed: int) -> None:
    context = served.context_length()

    strength = readout_of_scores(served, context, seed).strength
    expected = readout_of_scores(served.require_control(), context, seed).strength

    # 3-bit keys shrink a score of 8 nats by 1.7%, and the logit by 2.3%; noise adds 1%. A scale 10% off gives 13%.
    assert_within("logit of the answer over the control's", strength / expected, 1, 0.07, "scores-differ")


@requirement("E2E-11")
@needs(Need.COMPLETIONS, Need.REAL_MODEL, Need.CONTROL)
@asks_control(record_reading)
def test_probabilities_are_near_the_controls(
    served: ServerUnderTest, run: Run, record_property: Callable[[str, object], None]
) -> None:
    quality = quality_of(served, run.text)

    for name, fact in quality.facts(run.floors.perplexity_loss).items():
        note(name, fact)
        record_property(name, fact)  # for JUnit
    quality.assert_within(run.floors.perplexity_loss)
