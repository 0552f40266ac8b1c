"""The figures and the verdict, on logits whose true divergence is known."""

import numpy as np
import pytest

from tqconf.outcomes.errors import Inconclusive, Violation
from tqconf.quality.comparison import compare
from tqconf.quality.figures import Figures
from tqconf.quality.passages import Passage
from tqconf.quality.reading import Stop

ZIPF = -1.2 * np.log(np.arange(1, 1001))  # the 20 likeliest tokens have two thirds of the probability


def normalized(logits):
    return logits - np.logaddexp.reduce(logits)


def top(logprobs):
    return {int(token): float(logprobs[token]) for token in np.argsort(-logprobs)[:20]}


def steps(noise, count=120, seed=0):
    """Return pairs of lists of the likeliest tokens, and their mean divergence over all tokens."""
    generator = np.random.default_rng(seed)
    control = normalized(ZIPF)
    tested = [normalized(ZIPF + generator.normal(0, noise, len(ZIPF))) for _ in range(count)]
    exact = np.mean([np.exp(control) @ (control - one) for one in tested])
    return [(top(control), top(one)) for one in tested], exact


def quality(decode, prefill=(0, 0, 0), count=120):
    """Take the noise at each of three depths."""
    control, tested = [], []
    for depth, *noises in zip((256, 1024, 4096), prefill, decode, strict=True):
        pairs = list(zip(*(steps(noise, count, depth)[0] for noise in noises), strict=True))
        for side, reading in enumerate((control, tested)):
            reading.append((Passage((), depth), {at: Stop(p[side], d[side]) for at, (p, d) in enumerate(pairs)}))
    return compare(control, tested)


@pytest.mark.parametrize("noise", [0.05, 0.3, 0.6])
def test_top_tokens_give_the_divergence_over_all_tokens(noise):
    pairs, exact = steps(noise)

    found = Figures.of(pairs)

    assert found.kl == pytest.approx(exact, rel=0.1)
    assert found.kl_low < exact < found.kl_high


def test_equal_servers_have_no_divergence_even_where_tokens_tie():
    found = Figures.of([({1: -1.0, 2: -1.0}, {2: -1.0, 1: -1.0})] * 20)

    assert (found.kl, found.kl_high, found.same_top) == (0, 0, 1)


def test_small_loss_passes_and_is_shown_by_depth():
    found = quality([0.2, 0.2, 0.3])

    found.assert_within(0.1)
    facts = found.facts(0.1)
    assert "of 360 decode steps; perplexity +2." in facts["quality"]
    assert facts["quality after 4,096 tokens"].endswith("prefill KL 0, same top token 100%")


@pytest.mark.parametrize(
    ("decode", "prefill", "where"),
    [
        ([0.6] * 3, [0] * 3, "at decode steps ("),
        ([0.1] * 3, [0.6] * 3, "in prefill ("),
        ([0.1, 0.1, 0.6], [0] * 3, "at decode steps after 4,096 tokens"),
    ],
)
def test_large_loss_fails_as_the_types_cost_unless_the_limit_is_moved(decode, prefill, where):
    found = quality(decode, prefill)

    with pytest.raises(Violation, match="not a bug") as caught:
        found.assert_within(0.1)

    assert (caught.value.symptom, where in str(caught.value)) == ("quality-loss", True)
    found.assert_within(0.3)


def test_garbage_is_not_excused_as_the_types_cost():
    with pytest.raises(Violation, match="the build has a fault") as caught:
        quality([5] * 3).assert_within(0.1)

    assert caught.value.symptom == "probabilities-differ"


@pytest.mark.parametrize("share", [0.95, 1.05])
def test_loss_within_the_noise_of_its_limit_neither_passes_nor_fails(share):
    found = quality([0.45] * 3)

    with pytest.raises(Inconclusive, match="too close to the limit"):
        found.assert_within(share * found.whole.decode.perplexity_loss)


def test_too_few_steps_decide_nothing():
    with pytest.raises(Inconclusive, match="only 90 decode steps"):
        quality([0] * 3, count=30)


def test_control_with_another_tokenizer_decides_nothing():
    with pytest.raises(Inconclusive, match="the same model"):
        compare([(Passage((1, 2), 1), {})], [(Passage((1, 3), 1), {})])
