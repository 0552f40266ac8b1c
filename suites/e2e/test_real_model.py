"""A trained model, from `--tq-server` or a recipe. What it could not do unquantized is not held against the build."""

import pytest

from tqconf.catalog import requirement
from tqconf.checks.text import TooWeak, assert_continues, looping
from tqconf.outcomes import HarnessError, Violation
from tqconf.serving import prose
from tqconf.serving.served import Served

needs = pytest.mark.needs
pytestmark = needs("text")


@requirement("E2E-13")
@needs("completions")
def test_copies_sentences(served: Served) -> None:
    """Any model that is worth serving can, so a server that cannot gets no pass."""
    try:
        assert_continues(served, *map(prose.copying, prose.SENTENCES))
    except TooWeak as excuse:
        advice = "" if served.setup.control else "; --tq-control would tell the model from the build"
        raise HarnessError(f"the server cannot copy one sentence: {excuse}{advice}") from None


@requirement("E2E-13")
@needs("completions")
@pytest.mark.parametrize("context", [1000, pytest.param("limit", marks=[needs("consent"), needs("2400")])])
@pytest.mark.parametrize("depth", [0.05, 0.5, 0.95])
def test_recalls_a_needle(served: Served, seed: int, depth: float, context: int | str) -> None:
    longest = served.context - 64

    assert_continues(served, prose.needle(min(context, longest) if isinstance(context, int) else longest, depth, seed))


@requirement("E2E-13")
@needs("completions")
@pytest.mark.parametrize("language", ["english", "korean"])
def test_answers_short_questions(served: Served, language: str) -> None:
    assert_continues(served, *prose.questions(language))


@requirement("E2E-14")
def test_does_not_loop(served: Served) -> None:
    """One loop may be the model's own way. A server that has lost its context loops after any prompt."""
    prompts = prose.openings()[:3]

    def loops(one: Served) -> list[str]:
        return list(filter(None, [looping(one.server.generate(prompt, 56).text) for prompt in prompts]))

    if len(found := loops(served)) > 1:
        message = f"{len(found)} of {len(prompts)} answers repeat themselves, as with {found[0]!r}"
        if (control := served.control) and len(loops(control)) > 1:
            raise Violation("wrong-without-turboquant", f"{message}; unquantized too, so it is not TurboQuant's fault")
        raise Violation("loop", message)
