"""Check the log-probabilities of one answer and of its prompt. Those of the dice are known."""

from itertools import accumulate

from tqconf.canaries.vocabulary import DICE, name_of, tokens_in
from tqconf.traffic.findings import Aspect, Wrong, names_of
from tqconf.traffic.history import Choice
from tqconf.traffic.odds import LOGIT_ERROR, raw_logprobs
from tqconf.traffic.schedule import Request


def _likeliest(last: int, count: int) -> list[int]:
    right = raw_logprobs(last)
    return sorted(right, key=right.__getitem__, reverse=True)[:count]


def _check_scores(scores: dict[int, float], last: int, token: int, others: list[int], where: str) -> None:
    """Check one place's log-probabilities. They have to be those of its own token and of these others."""
    right, wanted = raw_logprobs(last), {token, *others}
    if not wanted <= scores.keys() or len(scores) > len(others) + 1:
        raise Wrong(
            Aspect.LOGPROBS,
            f"{where} has scores for {len(scores)} tokens, which should be for {names_of(list(wanted))}",
        )
    for die in wanted:
        if not abs(scores[die] - right[die]) <= 2 * LOGIT_ERROR:  # its own logit's error, and that of their sum
            raise Wrong(Aspect.LOGPROBS, f"{where} gives {name_of(die)} {scores[die]:.2f}, and not {right[die]:.2f}")


def _check_ranks(ranks: dict[int, int | None], last: int, where: str) -> None:
    right = raw_logprobs(last)
    for die in ranks.keys() & right.keys():
        above = sum(score > right[die] + 2 * LOGIT_ERROR for score in right.values())
        level = sum(score > right[die] - 2 * LOGIT_ERROR for score in right.values())
        if ranks[die] not in (None, *range(above + 1, level + 1)):
            raise Wrong(Aspect.LOGPROBS, f"{where} gives {name_of(die)} the rank {ranks[die]}, and not {above + 1}")


def _check_answer(choice: Choice, said: list[int], made: int, request: Request, top: int) -> None:
    echoed = len(request.prompt) if request.fields.echo else 0
    scored = [token for text, _ in choice.logprobs[echoed:] for token in tokens_in(text)]
    if scored[: len(said)] != said or len(scored) > made:  # a stop may be scored, with the rest of its step
        raise Wrong(Aspect.LOGPROBS, f"its {len(scored)} scored tokens are not the {len(said)} of its text")
    if choice.text_offsets not in ([], [0, *accumulate(len(text) for text, _ in choice.logprobs[:-1])]):
        raise Wrong(Aspect.LOGPROBS, "its text_offset does not say where each token begins")
    text = [*request.context, *said]
    first = len(request.context) - echoed
    for place, (_, own) in enumerate(choice.logprobs[: echoed + len(said)]):
        if first + place and (last := text[first + place - 1]) in DICE and (token := text[first + place]) in DICE:
            others = choice.top_logprobs[place] if place < len(choice.top_logprobs) else {}
            scores = {die: score for name, score in others.items() for die in tokens_in(name)} | {token: own}
            asked = request.fields.logprob_token_ids or _likeliest(last, top)
            _check_scores(scores, last, token, asked, f"token {place} of the answer")


def _check_prompt(choice: Choice, prompt: list[int], top: int) -> None:
    if len(choice.prompt_logprobs) != len(prompt):
        raise Wrong(Aspect.LOGPROBS, f"it has scores for {len(choice.prompt_logprobs)} tokens of the prompt")
    for place in range(1, len(prompt)):
        where = f"token {place} of the prompt"
        if prompt[place] not in choice.prompt_logprobs[place]:
            raise Wrong(Aspect.LOGPROBS, f"{where} has no score of its own")
        if (last := prompt[place - 1]) in DICE and prompt[place] in DICE:
            _check_scores(choice.prompt_logprobs[place], last, prompt[place], _likeliest(last, top), where)
            _check_ranks(choice.prompt_ranks[place], last, where)


def check_logprobs(choice: Choice, said: list[int], made: int, request: Request) -> None:
    fields = request.fields
    if fields.logprobs is not None and request.context[-1] in DICE:
        _check_answer(choice, said, made, request, fields.logprobs)
    if fields.prompt_logprobs is not None:
        _check_prompt(choice, request.context, fields.prompt_logprobs)
