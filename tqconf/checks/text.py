"""Is a real model's wrong answer the build's fault, or is the model too weak for the question?"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from tqconf.outcomes import Refused, Violation
from tqconf.serving.served import Served

# Quantizing moves a logit by tenths of a nat, so it overturns close calls. A lead of 2.2 nats is none.
SURE = math.log(0.9)
_LOOP = re.compile(r"(.{1,24}?)\1{7,}", re.DOTALL)


class TooWeak(Refused):
    """Nothing shows that this model could have answered."""


@dataclass(frozen=True)
class Cloze:
    """Plain text to be continued, which needs no chat template and gives a model no room to think first."""

    prompt: str
    answer: str

    @property
    def tokens(self) -> int:
        """Enough for the answer: a token holds a digit, or about three other bytes."""
        return (
            4 + len(re.findall(rb"\d|[^\d]{1,3}", self.answer.encode())) + 2 * len(re.findall(r"[^ -~]", self.answer))
        )


def looping(text: str) -> str | None:
    """A few words or less, over and over. A weak model's own loops are whole sentences."""
    return next((found[1] for found in _LOOP.finditer(text) if len(found[0]) >= 48), None)


def _sure_of(witness: Served, cloze: Cloze, departure: int) -> bool:
    """Whether the witness is sure of the answer where the server left it. Each token gets a prefill of its own."""
    said = cloze.answer[: max(cloze.answer.rfind(" ", 0, departure + 1), 0)]
    while len(said) <= departure:
        reply = witness.server.generate(cloze.prompt + said, 1, logprobs=1)
        said += reply.text
        right = reply.text and cloze.answer.startswith(said[: len(cloze.answer)])
        sure = any(logprob >= SURE for step in reply.logprobs[:1] for logprob in step.values())
        if not right or (len(said) > departure and not sure):
            return False
    return True


def assert_continued(served: Served, cloze: Cloze, text: str) -> None:
    """The witness is the control. With none, it is the server's own prefill, which takes another path than decode."""
    if text.startswith(cloze.answer):
        return
    departure = next(at for at in range(len(cloze.answer)) if text[at : at + 1] != cloze.answer[at])
    told = f"it says {text[max(departure - 30, 0) : departure + 40]!r}"
    told += f" for {cloze.answer[max(departure - 30, 0) : departure + 40]!r}"
    control = served.control
    if control and control.context < (served.setup.context or 0) and len(cloze.prompt) > 3 * control.context:
        control = None  # its context was cut to fit the card
    witness = "an unquantized cache" if control else "its own prefill"
    if not _sure_of(control or served, cloze, departure):
        raise TooWeak(f"{told}, but {witness} is not sure of that either, so it is not TurboQuant's fault")
    raise Violation("loop" if looping(text) else "wrong-text", f"{told}, of which {witness} is sure")


def assert_continues(served: Served, *clozes: Cloze) -> None:
    """Those that are beyond the model are passed over, unless all are."""
    excuses = []
    for cloze in clozes:
        try:
            assert_continued(served, cloze, served.server.generate(cloze.prompt, cloze.tokens).text)
        except TooWeak as excuse:
            excuses.append(excuse)
    if len(excuses) == len(clozes):
        raise excuses[0]


def says(text: str, words: str) -> bool:
    """A chat model may add words around them, and choose its own case and punctuation."""
    said, wanted = (" ".join(re.findall(r"\w+", one.lower())) for one in (text, words))
    return wanted in said


def assert_repeats(served: Served, sentences: Sequence[str]) -> None:
    """Through chat. One slip may be a close call, so the server fails only if it gets none and the control all."""

    def answer(one: Served, sentence: str) -> str:
        return one.server.generate(f"Repeat this sentence exactly: {sentence}", 48).text

    said = []
    for sentence in sentences:
        said.append(answer(served, sentence))
        if says(said[-1], sentence):
            return
    told = f"it says {said[0][:100]!r} for {sentences[0]!r}"
    if all(map(looping, said)) or ((control := served.control) and all(says(answer(control, s), s) for s in sentences)):
        raise Violation("loop" if looping(said[0]) else "wrong-text", told)
    raise TooWeak(f"{told}, and no unquantized control shows that the model can")
