"""A trained model, from `--tq-server` or a recipe. What it could not do unquantized is not held against the build."""

import pytest

from tqconf.e2e import text_prompts
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.e2e.text import LOOP_CHARACTERS, TooWeak, assert_continues, looping, record_continuations, reply_to
from tqconf.e2e.text_prompts import Cloze
from tqconf.outcomes.blame import blame_by_control
from tqconf.outcomes.errors import Inconclusive, Violation
from tqconf.plugin.markers import asks_control, needs, requirement
from tqconf.spec.needs import MinContext, Need

pytestmark = needs(Need.REAL_MODEL)
COPYING = [text_prompts.copying(sentence) for sentence in text_prompts.SENTENCES]


def needle(served: ServerUnderTest, seed: int, depth: float, context: int | str) -> Cloze:
    longest = served.context_length() - 64
    return text_prompts.needle(min(context, longest) if isinstance(context, int) else longest, depth, seed)


def answers_to_openings(server: ServerUnderTest) -> list[str]:
    return [reply_to(server, prompt, 56).text for prompt in text_prompts.openings()]


def loops_in(texts: list[str]) -> list[str]:
    return list(filter(None, map(looping, texts)))


# The needles come first. Their prompts are long, and the control is recorded only for the cases that are still to run.
@requirement("E2E-13")
@needs(Need.COMPLETIONS)
@pytest.mark.parametrize("context", [1000, pytest.param("limit", marks=needs(MinContext(2400), Need.MAY_CRASH))])
@pytest.mark.parametrize("depth", [0.05, 0.5, 0.95])
@asks_control(lambda case: record_continuations(case, needle(case.served, case.seed, **case.parameters)))
def test_recalls_a_needle(served: ServerUnderTest, seed: int, depth: float, context: int | str) -> None:
    assert_continues(served, needle(served, seed, depth, context))


@requirement("E2E-13")
@needs(Need.COMPLETIONS)
@asks_control(lambda case: record_continuations(case, *COPYING))
def test_copies_sentences(served: ServerUnderTest) -> None:
    """Any model that is worth serving can, so a server that cannot gets no pass."""
    try:
        assert_continues(served, *COPYING)
    except TooWeak as excuse:
        raise Inconclusive(f"the server cannot copy one sentence: {excuse}") from None


@requirement("E2E-13")
@needs(Need.COMPLETIONS)
@pytest.mark.parametrize("language", ["english", "korean"])
@asks_control(lambda case: record_continuations(case, *text_prompts.questions(**case.parameters)))
def test_answers_short_questions(served: ServerUnderTest, language: str) -> None:
    assert_continues(served, *text_prompts.questions(language))


@requirement("E2E-14")
@asks_control(lambda case: answers_to_openings(case.control))
def test_does_not_loop(served: ServerUnderTest) -> None:
    """One loop may be the model's own way. A server that has lost its context loops after any prompt."""
    said = answers_to_openings(served)

    if len(found := loops_in(said)) > 1:
        failure = Violation("loop", f"{len(found)} of {len(said)} answers repeat themselves, as with {found[0]!r}")
        control_passes = served.ask_control(lambda control: len(loops_in(answers_to_openings(control))) <= 1)
        raise blame_by_control(failure, control_passes=control_passes)
    if sum(len(text) >= LOOP_CHARACTERS for text in said) < 2:
        raise Inconclusive("the answers are too short to hold a loop")
