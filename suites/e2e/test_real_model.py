"""A trained model, from `--tq-server` or a recipe. What it could not do unquantized is not held against the build."""

import pytest

from tqconf.e2e import text_prompts
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.e2e.text import LOOP_CHARACTERS, TooWeak, assert_continues, looping
from tqconf.outcomes.blame import blame_by_control
from tqconf.outcomes.errors import Inconclusive, Violation
from tqconf.plugin.markers import needs, requirement
from tqconf.spec.needs import MinContext, Need

pytestmark = needs(Need.REAL_MODEL)


@requirement("E2E-13")
@needs(Need.COMPLETIONS)
def test_copies_sentences(served: ServerUnderTest) -> None:
    """Any model that is worth serving can, so a server that cannot gets no pass."""
    try:
        assert_continues(served, *map(text_prompts.copying, text_prompts.SENTENCES))
    except TooWeak as excuse:
        raise Inconclusive(f"the server cannot copy one sentence: {excuse}") from None


@requirement("E2E-13")
@needs(Need.COMPLETIONS)
@pytest.mark.parametrize("context", [1000, pytest.param("limit", marks=needs(MinContext(2400), Need.MAY_CRASH))])
@pytest.mark.parametrize("depth", [0.05, 0.5, 0.95])
def test_recalls_a_needle(served: ServerUnderTest, seed: int, depth: float, context: int | str) -> None:
    longest = served.context_length() - 64

    assert_continues(
        served, text_prompts.needle(min(context, longest) if isinstance(context, int) else longest, depth, seed)
    )


@requirement("E2E-13")
@needs(Need.COMPLETIONS)
@pytest.mark.parametrize("language", ["english", "korean"])
def test_answers_short_questions(served: ServerUnderTest, language: str) -> None:
    assert_continues(served, *text_prompts.questions(language))


@requirement("E2E-14")
def test_does_not_loop(served: ServerUnderTest) -> None:
    """One loop may be the model's own way. A server that has lost its context loops after any prompt."""
    prompts = text_prompts.openings()[:3]

    def answers(one: ServerUnderTest) -> list[str]:
        return [one.connect().generate(prompt, 56).text for prompt in prompts]

    def loops(texts: list[str]) -> list[str]:
        return list(filter(None, map(looping, texts)))

    said = answers(served)

    if len(found := loops(said)) > 1:
        failure = Violation("loop", f"{len(found)} of {len(prompts)} answers repeat themselves, as with {found[0]!r}")
        raise blame_by_control(failure, control_passes=served.ask_control(lambda one: len(loops(answers(one))) <= 1))
    if sum(len(text) >= LOOP_CHARACTERS for text in said) < 2:
        raise Inconclusive("the answers are too short to hold a loop")
