"""Agents' sessions: that a canary has their answers, and what the checker makes of wrong ones."""

import json
from dataclasses import replace
from random import Random

import pytest

from tests.traffic.histories import HYBRID, aspects
from tqconf.canaries import CANARIES
from tqconf.canaries.chat import ChatFormat
from tqconf.canaries.rule import Rule
from tqconf.canaries.scripts import decoy_for
from tqconf.canaries.vocabulary import POISON, text_of
from tqconf.servers.client import Message
from tqconf.servers.engines.vllm_parsers import REASONING_PARSER, TOOL_PARSER, chat_format_of, flags_for_parser
from tqconf.servers.flags import Flags
from tqconf.text.bad_input import BadInput
from tqconf.traffic import agents, chat_styles
from tqconf.traffic.history import Choice, Exchange
from tqconf.traffic.probe import CHAT_ROOM
from tqconf.traffic.schedule import SavedFailure

QWEN = replace(HYBRID, chat_format=ChatFormat("optional", "xml"), forces_calls=True)


@pytest.mark.parametrize("form", [ChatFormat(), QWEN.chat_format, ChatFormat("always", "json")], ids=str)
def test_canary_gives_each_answer_but_where_a_grammar_has_to_step_in(form):
    for seed in range(3):
        profile = replace(QWEN, chat_format=form, forces_calls=bool(form.calls))
        schedule = agents.agent_sessions(profile, seed)
        for request in [*schedule.varied(7).requests, *agents.fine_point_sessions(profile, seed).requests]:
            rule, body = Rule(request.prompt), request.chat.body
            has_grammar = "response_format" in body or isinstance(body.get("tool_choice"), dict)
            has_grammar |= any("strict" in tool["function"] for tool in body.get("tools", []))
            decoys = 0
            for token in request.chat.answer:
                if rule.answer() != token:
                    assert rule.answer() == decoy_for(token)
                    decoys += 1
                rule.read(token)
            assert bool(decoys) == has_grammar
        assert max(len(first.prompt) + first.max_tokens for first, *_ in schedule.sessions) <= CHAT_ROOM


def answered(style, stream=True, token_ids=True):
    """Return what a correct server makes of one chat."""
    (request,) = agents.session(QWEN, Random(1), [(style, stream)])
    request, chat = replace(request, fields=replace(request.fields, return_token_ids=token_ids)), request.chat
    calls = [
        {"id": f"id{index}", "type": "function", "function": {"name": one.name, "arguments": json.dumps(one.arguments)}}
        for index, one in enumerate(chat.calls)
    ]
    message = Message()
    message.add({"message": {"role": "assistant", "reasoning": chat.reasoning, "content": chat.content}})
    message.add({"message": {"tool_calls": calls}})
    choice = Choice(finish_reasons=chat.finish_reasons[:1], token_ids=chat.answer * token_ids, message=message)
    read, made = len(request.prompt), len(chat.answer)
    usage = {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}
    return Exchange(request, {0: choice}, usage, prompt_token_ids=request.prompt * token_ids)


def in_message(**changes):
    return lambda exchange: vars(exchange.choices[0].message).update(changes)


def in_choice(**changes):
    return lambda exchange: vars(exchange.choices[0]).update(changes)


def cut_the_tag(exchange):
    exchange.choices[0].message.text = exchange.request.chat.content.removesuffix("<tool")


@pytest.mark.parametrize(
    ("style", "stream", "spoil", "aspect"),
    [
        (chat_styles.prose, True, lambda exchange: exchange.prompt_token_ids.reverse(), "chat"),
        (chat_styles.prose, True, lambda exchange: exchange.usage.update(completion_tokens=1), "chat"),
        (chat_styles.prose, True, in_message(text="\N{REPLACEMENT CHARACTER}"), "chat"),
        (chat_styles.prose, True, in_choice(token_ids=[5000]), "tokens"),
        (chat_styles.prose, True, in_message(role=None), "role"),
        (chat_styles.prose_that_ends_like_a_call, True, cut_the_tag, "held_back"),
        (chat_styles.named_call, True, in_message(reasoning=""), "reasoning"),
        (chat_styles.call_without_arguments, True, in_message(calls={0: ["now", ""]}), "tool_streams"),
        (chat_styles.call, False, in_message(calls={}), "tool_calls"),
        (chat_styles.call, False, in_choice(finish_reasons=["stop"]), "tool_calls"),
        (chat_styles.call, True, in_message(typed_calls=set()), "tool_streams"),
        (chat_styles.two_calls, True, in_message(call_ids={0: {"a"}, 1: {"a"}}), "tool_streams"),
        (chat_styles.json_answer, False, in_choice(token_ids=[5000]), "json_schema"),
        (chat_styles.json_answer, False, in_choice(token_ids=[POISON]), "tokens"),
        (chat_styles.any_json_object, False, lambda exchange: setattr(exchange, "refusal", "HTTP 500"), "json_object"),
    ],
)
def test_each_fault_fails_its_own_aspect(style, stream, spoil, aspect):
    exchange = answered(style, stream)
    assert aspects(exchange) == []

    spoil(exchange)

    assert aspects(exchange) == [aspect]


@pytest.mark.parametrize(("token_ids", "blamed"), [(False, "tokens"), (True, "tool_streams")])
def test_parser_is_blamed_beside_a_wrong_model_only_if_its_own_tokens_were_right(token_ids, blamed):
    garbled, lost = answered(chat_styles.prose, token_ids=False), answered(chat_styles.call, token_ids=token_ids)
    in_message(text=text_of(5000))(garbled)
    in_message(calls={})(lost)

    assert aspects(garbled, lost) == ["tokens", blamed]


def test_saved_chats_are_read_back_whole_and_a_broken_one_is_refused(tmp_path):
    path = tmp_path / "saved.json"
    saved = SavedFailure("suites/e2e/test_traffic.py::test", "", agents.agent_sessions(QWEN, 0))
    saved.write(path)
    assert SavedFailure.read(path) == saved

    path.write_text(path.read_text().replace('{"type": "json_object"}', "1"))
    with pytest.raises(BadInput, match="response_format is no object"):
        SavedFailure.read(path)


@pytest.mark.parametrize(
    ("flag", "parser", "form"),
    [
        (TOOL_PARSER, "qwen3_coder", ChatFormat(calls="xml")),
        (TOOL_PARSER, "hermes", ChatFormat(calls="json")),
        (REASONING_PARSER, "qwen3", ChatFormat("optional")),
        (TOOL_PARSER, "qwen3", None),
        (REASONING_PARSER, "gemma4", None),
    ],
)
def test_flags_for_a_parser_bring_its_format(flag, parser, form):
    words = flags_for_parser(CANARIES["dense"], flag, parser)

    assert (words and chat_format_of(Flags.parse(words, {}))) == form
    assert flags_for_parser(replace(CANARIES["dense"], version=2), flag, parser) is None
