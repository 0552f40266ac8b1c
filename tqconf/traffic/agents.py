"""Sessions of an agent: chats that call tools, get their results, and end in prose or in JSON."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from random import Random
from typing import Any

from tqconf.canaries.chat import call_text, render
from tqconf.canaries.pieces import THINK, THINK_END
from tqconf.canaries.scripts import script
from tqconf.canaries.tokenizer import encode
from tqconf.canaries.vocabulary import END_OF_TEXT, FILLERS, MUTE, text_of
from tqconf.traffic import chat_styles
from tqconf.traffic.chat_styles import ChatTurn, Style, Unused
from tqconf.traffic.fine_points import fine_points
from tqconf.traffic.profile import Profile
from tqconf.traffic.schedule import Chat, Fields, Request, Schedule, Session

FAST_REPEATS = 2
SPARE_TOKENS = 4  # that an answer may have beyond the right ones, so that one which does not end is seen to go on


def _tool(name: str, schema: dict[str, Any], *, is_strict: bool) -> dict[str, Any]:
    function = {"name": name, "description": "Looks", "parameters": schema}
    return {"type": "function", "function": function | ({"strict": True} if is_strict else {})}


def _request(turn: ChatTurn, messages: list[dict[str, Any]], opening: int, *, stream: bool) -> Request:
    """Return the request for a turn. Its script joins the last message, and stays out of the turns that follow."""
    random, profile, form = turn.random, turn.profile, turn.profile.chat_format.calls
    reasoning = turn.thought and f"{turn.thought}{turn.unused.words(turn.further_words)}.\n"
    calls = "\n".join(call_text(one.name, one.arguments, form) for one in turn.calls if form)
    answer = [*encode((reasoning and reasoning + turn.reasoning_end + turn.gap) + turn.content + calls), END_OF_TEXT]
    (cue,), forced = encode(THINK if reasoning else THINK_END), encode(text_of(MUTE).join(turn.forced))[::2]
    shown = script(cue, answer[:-1] if len(turn.calls) > 1 else answer, known=encode(turn.thought), forced=forced)

    text = messages[-1]["content"] + text_of(MUTE) + shown
    last = messages[-1] | {"content": random.choice([text, [{"type": "text", "text": text}]])}
    variables = {"opening": text_of(opening), "enable_thinking": bool(reasoning)}
    body = turn.options | {"messages": [*messages[:-1], last], "chat_template_kwargs": variables}
    if form and (turn.strict or "response_format" not in body):
        body["tools"] = [_tool(name, schema, is_strict=name in turn.strict) for name, schema in turn.tools.items()]
    fields: dict[str, Any] = {
        "return_token_ids": random.random() < 0.6,
        "stream_interval": random.choice([None, None, 7]) if stream else None,
    }
    fields = {name: value for name, value in fields.items() if name in profile.fields} | turn.fields
    chat = Chat(body, answer, reasoning, turn.content, turn.calls, ["tool_calls" if calls else "stop"])
    return turn.then(
        Request(encode(render(body)), len(answer) + SPARE_TOKENS, Fields(stream=stream, **fields), chat=chat)
    )


def _messages_after(chat: Chat, unused: Unused) -> list[dict[str, Any]]:
    """Return the right answer as an agent sends it back, and the tools' results or the user's next message."""
    answer: dict[str, Any] = {"role": "assistant", "content": chat.content or None}
    if chat.reasoning:  # engines differ in the name that they take
        answer |= dict.fromkeys(["reasoning", "reasoning_content"], chat.reasoning.strip())
    results = []
    for one in chat.calls:
        call_id = f"call-{unused.words(1).strip()}"
        function = {"name": one.name, "arguments": json.dumps(one.arguments)}
        answer.setdefault("tool_calls", []).append({"id": call_id, "type": "function", "function": function})
        results.append({"role": "tool", "tool_call_id": call_id, "content": unused.words(3)})
    return [answer, *(results or [{"role": "user", "content": unused.words(3)}])]


def _thinks(style: Style, profile: Profile, random: Random) -> bool:
    if profile.chat_format.reasoning == "optional":
        return chat_styles.REASONS.get(style, random.random() < 0.8)
    return profile.chat_format.reasoning == "always"


def session(profile: Profile, random: Random, turns: Sequence[tuple[Style, bool]]) -> Session:
    """Return one chat, from each turn's style and whether it is streamed.

    The start of each reasoning stands in the system message, so each answer needs the start of its prompt too.
    """
    unused, opening = Unused(random), random.choice(FILLERS)
    thoughts = [unused.thought() if _thinks(style, profile, random) else "" for style, _ in turns]
    messages = [
        {"role": "system", "content": text_of(MUTE).join([unused.words(1), *thoughts])},
        {"role": "user", "content": unused.words(3)},
    ]
    requests = []
    for (style, stream), thought in zip(turns, thoughts, strict=True):
        style(turn := ChatTurn(random, unused, profile, thought, random.randint(0, 3)))
        requests.append(request := _request(turn, messages, opening, stream=stream))
        assert request.chat
        messages += _messages_after(request.chat, unused)
    return requests


def _chats(profile: Profile, random: Random) -> Iterator[list[tuple[Style, bool]]]:
    """Yield the turns of some chats. Each style of call comes once streamed, and once whole."""
    calls = chat_styles.CALLS + chat_styles.FORCED_CALLS * profile.forces_calls
    middles = calls if profile.chat_format.calls else [chat_styles.prose, chat_styles.scored_prose]
    waiting = [(style, stream) for style in middles for stream in (True, False)]
    random.shuffle(waiting)
    ends = chat_styles.PROSE + chat_styles.JSON * ("structured_outputs" in profile.fields)
    for end, stream, count in zip(random.sample(ends, len(ends)), cycle([True, True, False]), cycle([2, 1, 2, 0, 2])):
        yield [*waiting[:count], (end, stream)]
        del waiting[:count]
    yield from ([turn] for turn in waiting)
    if profile.drafts and profile.chat_format.reasoning:
        yield from ([(style, True)] for style in chat_styles.AFTER_REASONING)
    yield [(chat_styles.prose, True)]  # this stream begins within a character
    yield [(chat_styles.prose_that_ends_like_a_call, True)]


def agent_sessions(profile: Profile, seed: int) -> Schedule:
    """Return chats of up to three turns, in which each style comes once, or several times for a fast server."""
    random = Random(seed)
    sessions = []
    for _ in range(FAST_REPEATS if profile.is_fast else 1):
        for turns in _chats(profile, random):
            requests = session(profile, random, turns)
            sessions.append([one for one in requests if len(one.prompt) + one.max_tokens <= profile.longest])
    return Schedule(sessions, clients=profile.at_once)


def fine_point_sessions(profile: Profile, seed: int) -> Schedule:
    """Return a streamed and a whole chat for each fine point."""
    random = Random(seed)
    sessions = []
    for style, thinks in fine_points(profile):
        reasoning = replace(profile.chat_format, reasoning="always" if thinks else None)
        for stream in (True, False):
            (request,) = session(replace(profile, chat_format=reasoning), random, [(style, stream)])
            sessions.append([chat_styles.changed(request, is_fine_point=True)])
    return Schedule(sessions, clients=profile.at_once)
