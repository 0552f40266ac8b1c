"""Check one chat request: the prompt that the server made of it, the model's tokens, and the parsed message."""

import json
from typing import Any

from tqconf.canaries.pieces import UNFINISHED_TAG
from tqconf.canaries.vocabulary import POISON, WORDS, text_of, tokens_in
from tqconf.servers.client import Message
from tqconf.text.output import excerpt
from tqconf.traffic.findings import OF_THE_CHAT_API, Aspect, TrafficFinding, Wrong
from tqconf.traffic.history import Choice, Exchange
from tqconf.traffic.profile import Profile
from tqconf.traffic.schedule import Chat, Request


def _aspect_of(request: Request, chat: Chat) -> Aspect:
    if chat.calls:
        return Aspect.TOOL_STREAMS if request.fields.stream else Aspect.TOOL_CALLS
    of_format = {"json_schema": Aspect.JSON_SCHEMA, "json_object": Aspect.JSON_OBJECT}
    return of_format.get(chat.body.get("response_format", {}).get("type"), Aspect.CHAT)


def _shown(tokens: list[int]) -> str:
    return excerpt(text_of(*tokens[:6])) if tokens else "nothing"


def _parting(found: list[int], right: list[int]) -> str:
    at = next((at for at, (one, other) in enumerate(zip(found, right, strict=False)) if one != other), None)
    at = min(len(found), len(right)) if at is None else at
    return f"from token {at} on has {_shown(found[at:])}, and should have {_shown(right[at:])}"


def _check_prompt(exchange: Exchange) -> None:
    right, read = exchange.request.prompt, exchange.usage.get("prompt_tokens")
    if exchange.prompt_token_ids and exchange.prompt_token_ids != right:
        raise Wrong(Aspect.CHAT, f"the prompt {_parting(exchange.prompt_token_ids, right)}")
    if read != len(right):
        raise Wrong(Aspect.CHAT, f"the server counts {read} tokens in a prompt of {len(right)}")


def _check_model(choice: Choice, request: Request, chat: Chat) -> None:
    """Keep a wrong token from being blamed on a parser. Without token ids, only a word that is out of place shows."""
    said, message = choice.token_ids, choice.message
    parts = [message.reasoning, message.text, *(arguments for _, arguments in message.calls.values())]
    foreign = [word for part in parts for word in tokens_in(part) if word in WORDS or word == POISON]
    foreign = [word for word in foreign if word not in chat.answer and not request.fields.stop]
    is_forced = (
        chat.is_fine_point or "response_format" in chat.body or chat.body.get("tool_choice") not in (None, "none")
    )
    aspect = _aspect_of(request, chat) if is_forced and POISON not in (*said, *foreign) else Aspect.TOKENS
    if request.fields.return_token_ids and said[: len(chat.answer)] != chat.answer:
        raise Wrong(aspect, f"the model's answer {_parting(said, chat.answer)}")
    if foreign:
        raise Wrong(aspect, f"the model says {_shown(foreign[:1])}, which is not in the right answer")
    if not said and choice.finish_reasons == ["length"] and "length" not in chat.finish_reasons:
        raise Wrong(aspect, f"the model's answer does not end after its {len(chat.answer)} tokens")


def may_be_the_models(finding: TrafficFinding) -> bool:
    """Tell whether a wrong token could have made a chat go wrong so, since the server has not told its tokens."""
    exchange = finding.exchange
    if not (exchange and (chat := exchange.request.chat)) or finding.aspect in OF_THE_CHAT_API:
        return False
    return any(choice.token_ids[: len(chat.answer)] != chat.answer for choice in exchange.choices.values())


def _canonical(arguments: Any) -> str:
    return json.dumps(arguments, sort_keys=True, ensure_ascii=False)  # as text, since True == 1


def _check_calls(message: Message, chat: Chat, aspect: Aspect) -> None:
    if list(message.calls) != list(range(len(chat.calls))):
        raise Wrong(aspect, f"its tool calls have the numbers {list(message.calls)}, and it has made {len(chat.calls)}")
    for index, right in enumerate(chat.calls):
        name, arguments = message.calls[index]
        try:
            is_right = name == right.name and _canonical(json.loads(arguments)) == _canonical(right.arguments)
        except ValueError:
            is_right = False
        if not is_right:
            raise Wrong(
                aspect, f"it calls {excerpt(name + arguments)}, and not {right.name}{_canonical(right.arguments)}"
            )
    ids = [message.call_ids.get(index, set()) for index in message.calls]
    if any(len(own) != 1 for own in ids) or len(set().union(*ids)) != len(ids):
        raise Wrong(aspect, "its tool calls do not each have one id of their own")
    if len(message.typed_calls) != len(ids):
        raise Wrong(aspect, 'a tool call lacks "type": "function"')


def _check_message(choice: Choice, request: Request, chat: Chat) -> None:
    """Parsers differ in the white space that they leave around the reasoning and the content."""
    message, aspect = choice.message, _aspect_of(request, chat)
    if message.reasoning.strip() != chat.reasoning.strip():
        what = f"its reasoning is {excerpt(message.reasoning)}, and should be {excerpt(chat.reasoning)}"
        raise Wrong(Aspect.REASONING, what)
    _check_calls(message, chat, aspect)
    if message.text.strip() != chat.content.strip():
        is_held_back = message.text.strip() + UNFINISHED_TAG == chat.content
        what = f"its content is {excerpt(message.text)}, and should be {excerpt(chat.content)}"
        raise Wrong(Aspect.HELD_BACK if is_held_back else aspect, what)
    if (
        len(choice.finish_reasons) != 1
        or choice.finish_reasons[0] not in chat.finish_reasons
        or choice.text_after_finish
    ):
        given = " and ".join(choice.finish_reasons) or "missing"
        more = ", with more after it" if choice.text_after_finish else ""
        raise Wrong(aspect, f"its finish_reason is {given}{more}, and should be {' or '.join(chat.finish_reasons)}")
    if chat.body.get("logprobs") and len(choice.logprobs) != len(chat.answer):
        raise Wrong(Aspect.CHAT, f"it has scores for {len(choice.logprobs)} of its {len(chat.answer)} tokens")


def check_chat(exchange: Exchange, chat: Chat, profile: Profile) -> None:
    request, fields = exchange.request, exchange.request.fields
    if exchange.refusal:
        raise Wrong(_aspect_of(request, chat), exchange.refusal)
    if sorted(exchange.choices) != list(range(fields.n)):
        raise Wrong(Aspect.CHAT, f"its answers have the numbers {sorted(exchange.choices)}")
    _check_prompt(exchange)
    for choice in exchange.choices.values():
        _check_model(choice, request, chat)
        _check_message(choice, request, chat)
    least, made = fields.n * len(chat.answer), exchange.usage.get("completion_tokens")
    if made not in range(least, least + (profile.drafts if fields.stop else 0) + 1):  # the rest of a verify step
        raise Wrong(Aspect.CHAT, f"its usage has {made} tokens for the answer, and not {least}")
    if (total := exchange.usage.get("total_tokens")) != len(request.prompt) + (made or 0):
        raise Wrong(Aspect.CHAT, f"its total of {total} tokens is not {len(request.prompt)} plus {made}")
    for role in {choice.message.role for choice in exchange.choices.values()} - {"assistant"}:
        raise Wrong(Aspect.ROLE, f"its role is {excerpt(role) if role else 'missing'}")
