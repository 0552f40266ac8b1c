"""Check one request's answers, token by token and then how they end."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tqconf.canaries.pieces import THINK, THINK_END
from tqconf.canaries.rule import continuation
from tqconf.canaries.tokenizer import encode
from tqconf.canaries.vocabulary import DICE, END_OF_TEXT, name_of, tokens_in
from tqconf.e2e.lost_state import without_spelling
from tqconf.traffic.check_chats import check_chat
from tqconf.traffic.check_logprobs import check_logprobs
from tqconf.traffic.findings import Aspect, TrafficFinding, Wrong, names_of
from tqconf.traffic.history import Choice, Exchange
from tqconf.traffic.odds import next_throw
from tqconf.traffic.profile import Profile
from tqconf.traffic.schedule import Request

NEARBY = 16  # tokens: a wrong one that belongs so near its place is a slip of the stream, and not of the model


def _aspect_of_fields(request: Request) -> Aspect:
    given = request.fields.given().keys()
    if "structured_outputs" in given:
        return Aspect.GRAMMAR
    if any(name.endswith("_penalty") for name in given):
        return Aspect.PENALTIES
    return Aspect.BIAS if given & {"logit_bias", "allowed_token_ids", "bad_words", "min_tokens"} else Aspect.SAMPLING


@dataclass
class _RightAnswers:
    """What a request may be answered with."""

    request: Request
    profile: Profile

    def __post_init__(self) -> None:
        self.throws_dice = self.request.context[-1] in DICE
        self.answer = continuation(self.request.context, self.request.max_tokens + NEARBY)

    def _has_spent_its_budget(self, said: Sequence[int]) -> bool:
        budget = self.request.fields.thinking_token_budget
        return budget is not None and [*self.request.context, *said][-budget - 1 :][:1] == encode(THINK)

    def after(self, said: Sequence[int]) -> set[int]:
        if self._has_spent_its_budget(said):
            return set(encode(THINK_END))
        if self.throws_dice:
            return set(next_throw(self.request, said, penalizes_prompt=self.profile.penalizes_prompt))
        following = set(self.answer[len(said) : len(said) + 1])
        if following == {END_OF_TEXT} and len(said) < self.request.fields.min_tokens:
            return set(self.request.fields.allowed_token_ids or ()) - following
        return following

    def aspect_of(self, token: int, place: int) -> Aspect:
        """Tell what kind of mistake a wrong token is."""
        if self.throws_dice:
            return _aspect_of_fields(self.request) if token in (*DICE, *encode(THINK_END)) else Aspect.TOKENS
        if len(self.request.prompt) == 1 and place > 0 and self.profile.has_links and self.profile.drafts:
            return Aspect.ONE_TOKEN_PROMPT  # a known fault, which would otherwise hide new ones
        if without_spelling([token]) == without_spelling(self.answer[place : place + 1]):
            return Aspect.STATE
        is_nearby = token in self.answer[max(place - NEARBY, 0) : place + NEARBY]
        is_stuck = place > 0 and token == self.answer[place - 1]  # as a canary is that has lost its context
        return Aspect.STREAM if is_nearby and not is_stuck else Aspect.TOKENS

    def stops(self) -> list[list[int]]:
        fields = self.request.fields
        return [*map(tokens_in, fields.stop or ()), *([token] for token in fields.stop_token_ids or ())]

    def stop_that_ends(self, said: list[int]) -> list[int] | None:
        is_late_enough = len(said) > self.request.fields.min_tokens
        return next((stop for stop in self.stops() if is_late_enough and said[-len(stop) :] == stop), None)

    def ends_in_a_loop(self, said: list[int]) -> bool:
        fields = self.request.fields
        if not (loop := fields.repetition_detection) or not fields.min_tokens <= len(said) < self.request.max_tokens:
            return False
        sizes, count = range(loop["min_pattern_size"], loop["max_pattern_size"] + 1), loop["min_count"]
        return any(len(said) >= size * count and said[-size * count :] == said[-size:] * count for size in sizes)


def said_in(choice: Choice, request: Request) -> list[int]:
    """Return the tokens of an answer's text, without the prompt that it was asked to echo."""
    tokens = tokens_in(choice.text)
    if not request.fields.echo:
        return tokens
    if tokens[: len(request.prompt)] != request.prompt:
        raise Wrong(Aspect.STREAM, "the answer does not begin with the prompt that it was to echo")
    return tokens[len(request.prompt) :]


def _check_tokens(said: list[int], expected: _RightAnswers) -> None:
    request = expected.request
    for place, token in enumerate(said):
        if place == request.max_tokens:
            raise Wrong(Aspect.ENDING, f"it has {len(said)} tokens, and max_tokens is {request.max_tokens}")
        if stop := expected.stop_that_ends(said[:place]):
            raise Wrong(
                Aspect.ENDING, f"it goes on for {len(said) - place} tokens after its stop, {names_of(stop[-1:])}"
            )
        if expected.ends_in_a_loop(said[:place]):
            raise Wrong(Aspect.ENDING, f"it goes on for {len(said) - place} tokens after it has repeated itself")
        if token not in (possible := expected.after(said[:place])):
            what = f"token {place} of the answer is {name_of(token)}, and should be {names_of(list(possible))}"
            raise Wrong(expected.aspect_of(token, place), what)


def _unshown_end(said: list[int], expected: _RightAnswers) -> list[int] | None:
    """Return the tokens that rightly stopped an answer and are not in its text. None if nothing can have stopped it."""
    fields = expected.request.fields
    if fields.structured_outputs and len(said) == len(fields.structured_outputs) < expected.request.max_tokens:
        return [END_OF_TEXT]
    if len(said) < expected.request.max_tokens and expected.after(said) == {END_OF_TEXT}:
        return [END_OF_TEXT]
    if fields.include_stop_str_in_output:
        return [] if expected.stop_that_ends(said) else None
    if stop := expected.stop_that_ends(said):
        raise Wrong(Aspect.ENDING, f"its text includes its stop, {names_of(stop[-1:])}")
    for stop in expected.stops():
        whole = said + stop
        can_come = all(whole[place] in expected.after(whole[:place]) for place in range(len(said), len(whole)))
        if can_come and len(whole) <= expected.request.max_tokens and expected.stop_that_ends(whole):
            return stop
    return None


def _check_finish_reason(choice: Choice, reasons: set[str]) -> None:
    if len(choice.finish_reasons) != 1 or choice.finish_reasons[0] not in reasons or choice.text_after_finish:
        given = " and ".join(choice.finish_reasons) or "missing"
        more = ", with text after it" if choice.text_after_finish else ""
        raise Wrong(Aspect.ENDING, f"its finish_reason is {given}{more}, and should be {min(reasons)}")


def _check_ending(choice: Choice, said: list[int], expected: _RightAnswers) -> int:
    """Check why an answer has ended, and return how many tokens the server had to make for it."""
    if expected.ends_in_a_loop(said):
        _check_finish_reason(choice, {"repetition"})
        return len(said)
    end = _unshown_end(said, expected)
    if end is None and len(said) < expected.request.max_tokens:
        raise Wrong(Aspect.ENDING, f"it ends after {len(said)} of {expected.request.max_tokens} tokens, with no stop")
    reasons = {"length" if end is None or expected.request.fields.ignore_eos else "stop"}
    if len(said) == len(expected.request.fields.structured_outputs or ()) == expected.request.max_tokens:
        reasons.add("stop")  # the grammar is complete too
    _check_finish_reason(choice, reasons)
    stop = expected.stop_that_ends(said + (end or []))
    for reason in choice.stop_reasons:
        if (tokens_in(reason) if isinstance(reason, str) else reason and [reason]) != stop:
            raise Wrong(Aspect.ENDING, f"its stop_reason is {reason!r}, and its stop is {names_of(stop or ())}")
    return len(said) + len(end or ())


def _check_usage(exchange: Exchange, read: int, made: int, profile: Profile) -> None:
    """A stop string is found in the text, so the rest of that step's tokens may have been counted by then."""
    spare = profile.drafts * len(exchange.choices) if exchange.request.fields.stop else 0
    prompt, completion, total = (exchange.used(part) for part in ("prompt", "completion", "total"))
    if prompt != read or completion not in range(made, made + spare + 1):
        raise Wrong(Aspect.USAGE, f"its usage is {prompt} and {completion} tokens, and not {read} and {made}")
    if total != read + completion:
        raise Wrong(Aspect.USAGE, f"its total of {total} tokens is not {prompt} plus {completion}")


def _check(exchange: Exchange, profile: Profile) -> None:
    request, fields = exchange.request, exchange.request.fields
    fits = len(request.context) < profile.context
    if fits == bool(exchange.refusal):
        raise Wrong(Aspect.LIMITS, exchange.refusal or f"it is served in a context of {profile.context} tokens")
    if exchange.refusal:
        return
    parts = [replace(request, prompt=prompt) for prompt in [request.prompt, *(fields.more_prompts or [])]]
    if not request.hangs_up and sorted(exchange.choices) != list(range(len(parts) * fields.n)):
        raise Wrong(Aspect.ENDING, f"its answers have the numbers {sorted(exchange.choices)}")
    made = 0
    for index, choice in exchange.choices.items():
        part = parts[index // fields.n % len(parts)]
        said, expected = said_in(choice, part), _RightAnswers(part, profile)
        _check_tokens(said, expected)
        if not request.hangs_up:
            made += (own := _check_ending(choice, said, expected))
            if fields.return_token_ids and choice.token_ids != said:
                raise Wrong(Aspect.STREAM, f"its {len(choice.token_ids)} token ids are not the {len(said)} of its text")
            check_logprobs(choice, said, own + (profile.drafts if fields.stop else 0), part)
    if fields.return_token_ids and exchange.prompt_token_ids not in [part.context for part in parts]:
        raise Wrong(Aspect.STREAM, f"its {len(exchange.prompt_token_ids)} prompt_token_ids are not those of its prompt")
    if not request.hangs_up:
        _check_usage(exchange, sum(len(part.context) for part in parts), made, profile)


def check_answers(exchange: Exchange, profile: Profile) -> Iterator[TrafficFinding]:
    """Yield the first thing that is wrong with a request's answers. What follows from it is not judged."""
    try:
        if chat := exchange.request.chat:
            check_chat(exchange, chat, profile)
        else:
            _check(exchange, profile)
    except Wrong as wrong:
        is_fine_point = chat and chat.is_fine_point and wrong.aspect is not Aspect.TOKENS
        yield TrafficFinding(Aspect.FINE_POINTS if is_fine_point else wrong.aspect, wrong.what, exchange)
