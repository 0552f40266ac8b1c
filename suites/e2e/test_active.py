"""Is the cache quantized at all, and no worse than its preset says? Every other case would pass with TurboQuant off."""

import math
from functools import cache

import pytest

from reference_kernels.formats import PRESETS
from tqconf.canaries import dense
from tqconf.canaries.tasks import copy_task
from tqconf.catalog import requirement
from tqconf.checks.copying import assert_copies, one_by_one
from tqconf.checks.limits import assert_at_least, assert_at_most, assert_within, note
from tqconf.checks.logits import TOP, Readout, mean_divergence, read_canary
from tqconf.outcomes import Refused, Violation
from tqconf.recipes.llama import KEYS, VALUES, LlamaRecipe
from tqconf.serving import prose
from tqconf.serving.served import Served

needs = pytest.mark.needs

# 128 Gaussian elements span 5.2 deviations, and rounding to a step leaves step / sqrt(12).
VALUE_ERROR = {bits: 5.2 / (2**bits - 1) / math.sqrt(12) for bits in (3, 4)}
# Half of what 4 bits leave. An 8-bit float leaves 0.027, and bfloat16 logits add about 0.01.
LEAST_VALUE_ERROR = VALUE_ERROR[4] / 2
# For 128 elements, in each fork's layout.
ROW_BYTES = {"f32": [512], "f16": [256], "bf16": [256], "q8_0": [136], "q5_1": [96], "q5_0": [88], "q4_1": [80]}
ROW_BYTES |= {"q4_0": [72], "iq4_nl": [72], "turbo4": [66, 68], "turbo3": [50, 56], "turbo2": [34, 40]}
ROW_BYTES |= {"turbo3_tcq": [52], "turbo2_tcq": [36]}
TOKEN_RECORD_BYTES = 32  # at most, for a saved token's id, position and sequence


def readout(served: Served, length: int, requests: int, seed: int) -> Readout:
    assert served.setup.canary
    tasks = [copy_task(length, 48, (seed, request)) for request in range(requests)]
    return read_canary(served.setup.canary, assert_copies(served, *tasks, play=one_by_one(tasks, logprobs=TOP)))


@cache
def divergence_from_control(served: Served) -> float:
    control = served.require_control()
    control_replies, replies = (
        [one.server.generate(prompt, 24, logprobs=TOP) for prompt in prose.openings()] for one in (control, served)
    )
    return mean_divergence(control_replies, replies)


@requirement("E2E-5")
@needs("canary")
def test_turboquant_is_active(served: Served, seed: int) -> None:
    """The canary's logits show its values' error, with no control. So few tokens leave the soft heads no choice."""
    error = readout(served, 11, 8, seed).value_error

    note("KV cache", f"{served.server.facts.capacity or 'unknown'} tokens")
    assert_at_least("value error", error, LEAST_VALUE_ERROR, "not-quantized", "the values have more than 4 bits")
    if served.setup.cache in PRESETS:  # halfway to twice the error, which is what one bit less gives
        assert_at_most("value error", error, 1.5 * VALUE_ERROR[PRESETS[served.setup.cache][1]], "too-lossy")


@requirement("E2E-5")
@needs("completions")
@needs("text")
@needs("evidence")
def test_real_model_has_a_quantized_cache(served: Served) -> None:
    facts = served.server.facts
    note("KV cache", f"{facts.cache or 'of unknown type'}, {facts.capacity or 'unknown'} tokens")
    if facts.cache and facts.cache.startswith(("auto", "fp8", "float", "bfloat")):
        raise Violation("not-quantized", f"the server says that its cache is {facts.cache}")
    if served.setup.cache is None and not isinstance(served.setup.source, str):
        raise Violation("not-quantized", "the recipe does not ask for a quantized cache")
    if served.control or not facts.cache:  # 8 bits give 0.004 on a small model, and 4 bits 0.1; equal caches give 0
        found = divergence_from_control(served)
        assert_at_least("divergence from the control", found, 1e-5, "not-quantized", "it answers exactly as that does")


@requirement("E2E-19")
@needs("canary")
@needs("slot-files")
def test_cache_has_the_types_that_were_asked_for(served: Served, seed: int) -> None:
    """A saved slot holds the cache's own bytes, so its growth shows what every layer uses, whatever the log says."""
    recipe, canary, sizes = served.setup.source, served.setup.canary, []
    assert isinstance(recipe, LlamaRecipe)
    assert canary
    names = [recipe.value(flag) or "f16" for flag in (KEYS, VALUES)]
    if unknown := [name for name in names if name not in ROW_BYTES]:
        raise Refused(f"the suite does not know the size of {unknown[0]}")
    for length in (16, 48):
        served.client.generate(copy_task(length, 1, seed).prompt, 1, id_slot=0)
        sizes.append(served.client.first_slot("save"))

    per_token = (sizes[1]["n_written"] - sizes[0]["n_written"]) / (sizes[1]["n_saved"] - sizes[0]["n_saved"])

    what, rows = f"bytes for a key and a value of {' and '.join(names)}:", dense.LAYERS * canary.kv_heads
    least, most = (sum(pick(ROW_BYTES[name]) for name in names) for pick in (min, max))
    assert_at_most(what, per_token / rows, most + TOKEN_RECORD_BYTES / rows, "other-cache-type")
    assert_at_least(what, per_token / rows, least, "other-cache-type")


@requirement("E2E-11")
@needs("canary")
@needs("control")
def test_scores_are_the_controls(served: Served, seed: int) -> None:
    """At this length the soft heads give the answer half their weight, so its logit follows their scores."""
    length = min(2000, served.context // 2)

    strength, expected = (readout(one, length, 1, seed).strength for one in (served, served.require_control()))

    # 3-bit keys shrink a score of 8 nats by 1.7%, and the logit by 2.3%; noise adds 1%. A scale 10% off gives 13%.
    assert_within("logit of the answer over the control's", strength / expected, 1, 0.07, "scores-differ")


@requirement("E2E-11")
@needs("completions")
@needs("text")
@needs("control")
def test_probabilities_are_near_the_controls(served: Served) -> None:
    """On a model of 135M, which suffers most, 4 bits give 0.15 nats, 3 bits 0.22 and 2 bits 0.75."""
    assert_at_most("divergence from the control", divergence_from_control(served), 0.5, "probabilities-differ")
