"""Tell from a wrong link or echo which of the things that an engine keeps between steps was lost."""

from collections.abc import Sequence

from tqconf.canaries.links import START, TURN, Spelled, is_link_or_echo
from tqconf.canaries.tasks import Task
from tqconf.canaries.vocabulary import ECHOES, LINKS


def without_spelling(tokens: Sequence[int]) -> list[int]:
    return [Spelled(Spelled.of(token).number).link if is_link_or_echo(token) else token for token in tokens]


def _source_of(tokens: Sequence[int], position: int) -> int:
    """Return the position at which the token at this one was worked out: for an echo, that of the link it asks for."""
    if tokens[position] not in ECHOES:
        return position - 1
    asked = Spelled.of(tokens[position - 1]).number
    link = Spelled(START if asked == TURN else asked).link
    return next(at for at, token in enumerate(tokens) if token in LINKS and without_spelling([token]) == [link])


def what_was_lost(task: Task, said: Sequence[int]) -> tuple[str, str] | None:
    """Return the symptom of the first wrong token, and a sentence on it. None if it tells nothing of the kind."""
    wrong = next((at for at, pair in enumerate(zip(said, task.answer, strict=False)) if pair[0] != pair[1]), None)
    if wrong is None or not (is_link_or_echo(task.answer[wrong]) and is_link_or_echo(said[wrong])):
        return None
    got, wanted = Spelled.of(said[wrong]), Spelled.of(task.answer[wrong])
    source = _source_of([*task.prompt, *task.answer], len(task.prompt) + wrong)
    in_prompt = source < len(task.prompt)
    where = f"position {source} of the prompt" if in_prompt else f"token {source - len(task.prompt)} of the answer"
    if got.number == wanted.number and got.latch != wanted.latch:
        return "recurrent-state-lost", f"the recurrent state, or a gate that writes to it, is wrong at {where}"
    if got.number == wanted.number:
        return "convolution-window-lost", f"the convolution's window is wrong at {where}"
    if task.answer[wrong] in LINKS:
        return (
            "prompt-slots-lost",
            f"at {where}, the first attention layer does not find what the prompt stored",
        )
    if not in_prompt:
        return "decoded-slots-lost", f"the key or value that a decode or verify step stored for {where} is lost"
    if source == len(task.prompt) - 1:  # what the first layer found there was the answer's first token, and right
        return "second-layer-lost", f"the second attention layer does not find what it stored at {where}"
    return "inner-output-lost", f"attention's output at {where} is wrong, or the next attention layer has lost it"
