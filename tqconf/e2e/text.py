"""Check a real model's answers. A wrong one is the build's fault only if the model is not too weak for the question."""

import math
import re
from collections.abc import Sequence

from tqconf.core.blame import blame_by_control
from tqconf.core.errors import Refused, Violation
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.e2e.text_prompts import Cloze

# Quantizing moves a logit by tenths of a nat, so it overturns close calls. A lead of 2.2 nats is none.
SURE = math.log(0.9)
_LOOP = re.compile(r"(.{1,24}?)\1{7,}", re.DOTALL)


class TooWeak(Refused):
    """Nothing shows that this model could have answered."""


def looping(text: str) -> str | None:
    """Return the few words, if any, that a text repeats over and over. A weak model's own loops are whole sentences."""
    return next((found[1] for found in _LOOP.finditer(text) if len(found[0]) >= 48), None)


def _sure_of(witness: ServerUnderTest, cloze: Cloze, departure: int) -> bool:
    """Tell whether the witness is sure of the answer where the server left it. Each token gets a prefill of its own."""
    said = cloze.answer[: max(cloze.answer.rfind(" ", 0, departure + 1), 0)]
    while len(said) <= departure:
        reply = witness.connect().generate(cloze.prompt + said, 1, logprobs=1)
        said += reply.text
        right = reply.text and cloze.answer.startswith(said[: len(cloze.answer)])
        sure = any(logprob >= SURE for step in reply.logprobs[:1] for logprob in step.values())
        if not right or (len(said) > departure and not sure):
            return False
    return True


def assert_continued(served: ServerUnderTest, cloze: Cloze, text: str) -> None:
    """Check a continuation. The witness for a wrong one is the control, or else the server's own prefill."""
    if text.startswith(cloze.answer):
        return
    departure = next(at for at in range(len(cloze.answer)) if text[at : at + 1] != cloze.answer[at])
    told = f"it says {text[max(departure - 30, 0) : departure + 40]!r}"
    told += f" for {cloze.answer[max(departure - 30, 0) : departure + 40]!r}"
    control = served.boot_control()
    if control and control.context_length() < min(served.settings.context or 0, len(cloze.prompt) / 3):
        control = None  # its context was cut to fit the GPU
    witness = "an unquantized cache" if control else "its own prefill"
    failure = Violation("loop" if looping(text) else "wrong-text", told)
    sure = _sure_of(control or served, cloze, departure)
    raise blame_by_control(failure, control_passes=sure, if_shared=TooWeak, control=witness)


def assert_continues(served: ServerUnderTest, *clozes: Cloze) -> None:
    """Check each continuation. Those that are beyond the model are passed over, unless all are."""
    excuses = []
    for cloze in clozes:
        try:
            assert_continued(served, cloze, served.connect().generate(cloze.prompt, cloze.tokens).text)
        except TooWeak as excuse:
            excuses.append(excuse)
    if len(excuses) == len(clozes):
        raise excuses[0]


def says(text: str, words: str) -> bool:
    """Tell whether a text has these words. A chat model may add others, and choose its own case and punctuation."""
    said, wanted = (" ".join(re.findall(r"\w+", one.lower())) for one in (text, words))
    return wanted in said


def assert_repeats(served: ServerUnderTest, sentences: Sequence[str]) -> None:
    """Ask in chat for sentences back. A slip may be a close call, so only missing all that the control gets fails."""

    def answer(one: ServerUnderTest, sentence: str) -> str:
        return one.connect().generate(f"Repeat this sentence exactly: {sentence}", 48).text

    said = []
    for sentence in sentences:
        said.append(answer(served, sentence))
        if says(said[-1], sentence):
            return
    failure = Violation("loop" if looping(said[0]) else "wrong-text", f"it says {said[0][:100]!r} for {sentences[0]!r}")
    if all(map(looping, said)):
        raise failure
    if not (control := served.boot_control()):
        raise TooWeak(f"{failure}, and no unquantized control shows that the model can")
    repeats = all(says(answer(control, sentence), sentence) for sentence in sentences)
    raise blame_by_control(failure, control_passes=repeats, if_shared=TooWeak)
