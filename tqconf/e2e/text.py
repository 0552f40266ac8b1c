"""Check a real model's answers. A wrong one is the build's fault only if the model is not too weak for the question."""

import math
import re
from collections.abc import Callable, Sequence

from tqconf.e2e.control_record import UpcomingCase, recorded
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.e2e.text_prompts import Cloze
from tqconf.outcomes.blame import blame_by_control
from tqconf.outcomes.errors import Inconclusive, NotApplicable, Violation
from tqconf.outcomes.measurements import note
from tqconf.servers.api import Reply
from tqconf.text.output import excerpt

# Quantizing moves a logit by tenths of a nat, so it overturns close calls. A lead of 2.2 nats is none.
SURE = math.log(0.9)
LOOP_CHARACTERS = 48
_LOOP = re.compile(r"(.{1,24}?)\1{7,}", re.DOTALL)


class TooWeak(NotApplicable):
    """The control shows that the model cannot do this with any cache."""


def looping(text: str) -> str | None:
    """Return the few words, if any, that a text repeats over and over. A weak model's own loops are whole sentences."""
    return next((found[1] for found in _LOOP.finditer(text) if len(found[0]) >= LOOP_CHARACTERS), None)


@recorded
def reply_to(server: ServerUnderTest, prompt: str, count: int, logprobs: int = 0) -> Reply:
    return server.connect().generate(prompt, count, logprobs=logprobs)


def blame_unless_too_weak(
    served: ServerUnderTest, failure: Violation, can: Callable[[ServerUnderTest], bool | None]
) -> Exception:
    """Return the exception for an answer that a weak model might give too. Only the control can acquit the build."""
    control_can = served.ask_control(can)
    if control_can is None:
        return Inconclusive(f"{failure}; only a control can tell a weak model from a broken build")
    return blame_by_control(failure, control_passes=control_can, if_shared=TooWeak)


def _sure_of(witness: ServerUnderTest, cloze: Cloze, departure: int) -> bool | None:
    """Tell whether the witness is sure of the answer where the server left it. None if it gives no probabilities."""
    said = cloze.answer[: max(cloze.answer.rfind(" ", 0, departure + 1), 0)]
    while len(said) <= departure:  # each token gets a prefill of its own
        reply = reply_to(witness, cloze.prompt + said, 1, logprobs=1)
        said += reply.text
        if not (reply.text and cloze.answer.startswith(said[: len(cloze.answer)])):
            return False
    return max(reply.logprobs[0].values()) >= SURE if reply.logprobs and reply.logprobs[0] else None


def _fits(served: ServerUnderTest, control: ServerUnderTest, cloze: Cloze) -> bool:
    """Tell whether the control takes the prompt. Its context may have been cut to fit the GPU."""
    return control.context_length() >= min(served.settings.context or 0, len(cloze.prompt) / 3)


def _does_not_loop(control: ServerUnderTest, cloze: Cloze) -> bool:
    return not looping(reply_to(control, cloze.prompt, cloze.tokens).text)


def record_continuations(case: UpcomingCase, *clozes: Cloze) -> None:
    """Ask the control all that `assert_continued` may ask it, wherever the server departs from these answers."""
    for cloze in clozes:
        if _fits(case.served, case.control, cloze):
            _does_not_loop(case.control, cloze)
            for departure in range(len(cloze.answer)):
                _sure_of(case.control, cloze, departure)


def assert_continued(served: ServerUnderTest, cloze: Cloze, text: str) -> None:
    """Check a continuation. A wrong one fails if a witness is sure of the right one, or if it loops on other words.

    A weak model that loses a close call may stutter on a word of the answer, so that alone convicts nobody.
    The witness is the control. Without one, the server's own prefill can convict its decode. It cannot acquit it,
    since both read the same cache.
    """
    if text.startswith(cloze.answer):
        return
    departure = next(at for at in range(len(cloze.answer)) if text[at : at + 1] != cloze.answer[at])
    start = max(departure - 30, 0)
    told = f"it says {excerpt(text, 70, start)} for {excerpt(cloze.answer, 70, start)}"

    def does_not_loop(control: ServerUnderTest) -> bool | None:
        return _does_not_loop(control, cloze) if _fits(served, control, cloze) else None

    def is_sure(control: ServerUnderTest) -> bool | None:
        return _sure_of(control, cloze, departure) if _fits(served, control, cloze) else None

    loop = looping(text)
    failure = Violation("loop" if loop else "wrong-text", told)
    if loop and not (loop.strip() and loop.strip() in cloze.answer):
        raise blame_by_control(failure, control_passes=served.ask_control(does_not_loop), if_shared=TooWeak)
    blamed = blame_unless_too_weak(served, failure, is_sure)
    if isinstance(blamed, Inconclusive) and _sure_of(served, cloze, departure):
        raise Violation(failure.symptom, f"{told}, of which its own prefill is sure")
    raise blamed


def assert_continues(served: ServerUnderTest, *clozes: Cloze) -> None:
    """Check each continuation. Those that the control shows to be beyond the model are passed over, unless all are."""
    too_hard, undecided = [], []
    texts = [reply_to(served, cloze.prompt, cloze.tokens).text for cloze in clozes]  # before the control's turn
    for cloze, text in zip(clozes, texts, strict=True):
        try:
            assert_continued(served, cloze, text)
        except TooWeak as excuse:
            too_hard.append(excuse)
            note("beyond the model", f"{len(too_hard)} of {len(clozes)}")
        except Inconclusive as doubt:
            undecided.append(doubt)
    if undecided or len(too_hard) == len(clozes):
        raise (undecided or too_hard)[0]


def says(text: str, words: str) -> bool:
    """Tell whether a text has these words. A chat model may add others, and choose its own case and punctuation."""
    said, wanted = (" ".join(re.findall(r"\w+", one.lower())) for one in (text, words))
    return wanted in said


def _repeated(server: ServerUnderTest, sentence: str) -> str:
    return reply_to(server, f"Repeat this sentence exactly: {sentence}", 48).text


def repeats_all(server: ServerUnderTest, sentences: Sequence[str]) -> bool:
    return all(says(_repeated(server, sentence), sentence) for sentence in sentences)


def assert_repeats(served: ServerUnderTest, sentences: Sequence[str]) -> None:
    """Ask in chat for sentences back. A slip may be a close call, so only missing all that the control gets fails."""
    said = []
    for sentence in sentences:
        said.append(_repeated(served, sentence))
        if says(said[-1], sentence):
            return
    failure = Violation(
        "loop" if looping(said[0]) else "wrong-text", f"it says {excerpt(said[0], 100)} for {sentences[0]!r}"
    )
    if all(map(looping, said)):
        raise failure
    raise blame_unless_too_weak(served, failure, lambda control: repeats_all(control, sentences))
