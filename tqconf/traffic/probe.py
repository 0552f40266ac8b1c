"""Find out what a server is like, before any traffic is drawn for it."""

from dataclasses import replace
from random import Random

from tqconf.canaries.chat import ChatFormat
from tqconf.canaries.pieces import CALL
from tqconf.canaries.tasks import copy_task
from tqconf.canaries.tokenizer import encode
from tqconf.canaries.vocabulary import DICE, text_of
from tqconf.e2e.copying import assert_copies
from tqconf.e2e.prefix_hits import block_tokens
from tqconf.e2e.server_under_test import ServerUnderTest, passing
from tqconf.outcomes.errors import Inconclusive, Violation
from tqconf.servers.api import Counters, Reply
from tqconf.servers.client import Message
from tqconf.servers.engines.base import Recipe
from tqconf.traffic import agents, chat_styles
from tqconf.traffic.history import Exchange
from tqconf.traffic.profile import MOST_AT_ONCE, USUAL_AT_ONCE, Profile
from tqconf.traffic.schedule import Fields, Request, Schedule
from tqconf.traffic.send import Sender

LEAST_ROOM = 90  # tokens for each request
CHAT_ROOM = 256  # tokens, which the first turn of any chat fits with its answer
# A server may decline these, as some do a bias under speculation. The report then lists them as untested.
_OPTIONAL = [
    Fields(priority=1),
    Fields(temperature=1, min_p=0.5),
    Fields(logit_bias={DICE[0]: 1}),
    Fields(allowed_token_ids=[DICE[0]]),
    Fields(bad_words=[text_of(DICE[0])]),
    Fields(logprobs=1, logprob_token_ids=[DICE[0]]),
    Fields(thinking_token_budget=1),
    Fields(structured_outputs=[[DICE[0]]]),
]


def _first_answer(served: ServerUnderTest) -> Reply:
    """Have a few words copied. A server that cannot even do that fails here, with the usual diagnosis."""
    task = copy_task(24, 12, "traffic")
    try:
        return assert_copies(served, task)[0]
    except Violation as failure:
        if served.spec.is_emulated and served.ask_control(passing(lambda one: assert_copies(one, task))) is not True:
            what = "this build serves nothing with its GPU emulated, which may be the emulation's fault"
            raise Inconclusive(f"{what}, so run it on a GPU: {failure}") from None
        raise


def _sent(served: ServerUnderTest, requests: list[Request]) -> list[Exchange]:
    return Sender(served.http_client(), served.engine, served.canary).send(Schedule([requests])).exchanges


def _declined(served: ServerUnderTest, offered: set[str]) -> set[str]:
    """Return the optional fields that the server knows, and refuses with its present settings."""
    requests = [Request(list(DICE), 1, fields) for fields in _OPTIONAL if fields.given().keys() <= offered]
    refused = [one.request for one in _sent(served, requests) if one.refusal]
    return {name for request in refused for name in request.fields.given()} - {"temperature", "logprobs"}


def _first_turns(
    served: ServerUnderTest, profile: Profile, form: ChatFormat, style: chat_styles.Style
) -> list[Exchange]:
    """Send one chat whole, and streamed."""
    trying = replace(profile, chat_format=form)
    return _sent(served, [agents.session(trying, Random(0), [(style, stream)])[0] for stream in (False, True)])


def _messages(exchanges: list[Exchange]) -> list[Message]:
    return [choice.message for one in exchanges for choice in one.choices.values()]


def _chat_format_seen(served: ServerUnderTest, profile: Profile) -> ChatFormat | None:
    """Find out what a server parses, if its flags do not tell. None if it does not use the canary's chat template."""
    thinking = _first_turns(served, profile, ChatFormat("always"), chat_styles.prose)
    if all(one.usage.get("prompt_tokens") != len(one.request.prompt) for one in thinking):
        return None
    form = ChatFormat()
    if any(message.reasoning for message in _messages(thinking)):
        can_skip = any(message.text for message in _messages(_first_turns(served, profile, form, chat_styles.prose)))
        form = ChatFormat("optional" if can_skip else "always")
    for trying in (replace(form, calls="xml"), replace(form, calls="json")):
        messages = _messages(_first_turns(served, profile, trying, chat_styles.call))
        if any(name in chat_styles.TOOLS for message in messages for name, _ in message.calls.values()):
            return trying
    return form


def _forces_own_format(served: ServerUnderTest, profile: Profile) -> bool:
    """Tell whether a required call may be in the model's own format. Older releases of vLLM demand a JSON list."""
    (request,) = agents.session(profile, Random(0), [(chat_styles.required_call, True)])
    assert request.chat
    (tag,) = encode(CALL)
    fields = Fields(stream=True, return_token_ids="return_token_ids" in profile.fields)
    (exchange,) = _sent(served, [replace(request, max_tokens=request.chat.answer.index(tag) + 1, fields=fields)])
    return not exchange.refusal and all(one.token_ids[-1:] in ([], [tag]) for one in exchange.choices.values())


def _with_chat(served: ServerUnderTest, profile: Profile) -> Profile:
    if not profile.reads_text:
        return replace(profile, no_chat="this canary is older and reads no text: write a new one with `tqconf canary`")
    if profile.longest < CHAT_ROOM:
        return replace(profile, no_chat=f"a chat needs room for {CHAT_ROOM} tokens, and has {profile.longest}")
    told = served.engine.chat_format(served.spec.source) if isinstance(served.spec.source, Recipe) else None
    if (form := told or _chat_format_seen(served, profile)) is None:
        return replace(profile, no_chat="the server does not use the canary's chat template: it may need --jinja")
    profile = replace(profile, chat_format=form)
    return replace(profile, forces_calls=form.calls is not None and _forces_own_format(served, profile))


def profile_of(served: ServerUnderTest, *, is_fast: bool) -> Profile:
    reply = _first_answer(served)
    client, settings, engine = served.http_client(), served.settings, served.engine
    info = client.info()
    separator = " " if " " in reply.text.strip() else ""
    offered = vars(Fields()).keys() & engine.fields_offered(client.transport)
    offered -= set() if separator else {"bad_words"}  # that tokenizer cannot read its own words
    has_one_cache = isinstance(served.spec.source, Recipe) and settings.gpus == 1  # replicas would take turns
    caches_prefixes = settings.caches_prefixes and info.caches_prefixes and has_one_cache
    can_fill = 1 < (settings.most_requests or 0) <= (MOST_AT_ONCE if is_fast else USUAL_AT_ONCE)
    profile = Profile(
        fields=frozenset(offered - _declined(served, offered)),
        context=served.context_length(),
        cache_tokens=served.cache_tokens()[0] or served.context_length(),
        block=info.block_tokens or Profile.block,
        chunk=settings.chunk,
        at_once=min(info.slots or settings.most_requests or USUAL_AT_ONCE, MOST_AT_ONCE),
        drafts=settings.drafts if settings.speculation else 0,
        has_links=served.canary.has_links,
        has_windows=served.canary.kind == "gemma4",
        reads_text=served.canary.reads_text,
        separator=separator,
        is_fast=is_fast,
        preempts=engine.preempts,
        policy=settings.policy if has_one_cache and can_fill else None,
        counts_traffic=isinstance(served.spec.source, Recipe) and (client.counters() or Counters()).finished > 0,
        penalizes_prompt=engine.penalizes_prompt,
        drafts_well=settings.speculation in (*served.canary.family.drafters, *engine.eager_drafters),
        known_drafts=(served.canary.kind, settings.speculation) == ("hybrid", "mtp"),
        hit_block=block_tokens(served) if caches_prefixes else None,
    )
    if profile.longest < LEAST_ROOM:
        raise Inconclusive(f"each request has room for only {profile.longest} tokens: give the server a longer context")
    return _with_chat(served, profile)
