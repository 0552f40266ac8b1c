"""Find out what a server is like, before any traffic is drawn for it."""

from tqconf.canaries.tasks import copy_task
from tqconf.canaries.vocabulary import DICE
from tqconf.e2e.copying import assert_copies
from tqconf.e2e.prefix_hits import block_tokens
from tqconf.e2e.server_under_test import ServerUnderTest, passing
from tqconf.outcomes.errors import Inconclusive, Violation
from tqconf.servers.api import Reply
from tqconf.servers.engines.base import Recipe
from tqconf.traffic.profile import Profile
from tqconf.traffic.schedule import Fields, Request, Schedule
from tqconf.traffic.send import Sender

USUAL_AT_ONCE, MOST_AT_ONCE = 8, 32
LEAST_ROOM = 90  # tokens for each request
# A server may decline these, as some do a bias under speculation. The report then lists them as untested.
_OPTIONAL = [
    Fields(priority=1),
    Fields(temperature=1, min_p=0.5),
    Fields(logit_bias={DICE[0]: 1}),
    Fields(allowed_token_ids=[DICE[0]]),
    Fields(bad_words=[f"t{DICE[0]}"]),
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


def _declined(served: ServerUnderTest, offered: set[str]) -> set[str]:
    """Return the optional fields that the server knows, and refuses with its present settings."""
    requests = [Request(list(DICE), 1, fields) for fields in _OPTIONAL if fields.given().keys() <= offered]
    history = Sender(served.http_client(), served.engine).send(Schedule([requests]))
    return {name for one in history.exchanges if one.refusal for name in one.request.fields.given()} - {"temperature"}


def profile_of(served: ServerUnderTest, *, is_fast: bool) -> Profile:
    reply = _first_answer(served)
    client, settings, engine = served.http_client(), served.settings, served.engine
    info = client.info()
    separator = " " if " " in reply.text.strip() else ""
    offered = vars(Fields()).keys() & engine.fields_offered(client.transport)
    offered -= set() if separator else {"bad_words"}  # that tokenizer cannot read its own words
    has_one_cache = isinstance(served.spec.source, Recipe) and settings.gpus == 1  # replicas would take turns
    caches_prefixes = settings.caches_prefixes and info.caches_prefixes and has_one_cache
    profile = Profile(
        fields=frozenset(offered - _declined(served, offered)),
        context=served.context_length(),
        cache_tokens=served.cache_tokens()[0] or served.context_length(),
        block=info.block_tokens or Profile.block,
        chunk=settings.chunk,
        at_once=min(info.slots or settings.most_requests or USUAL_AT_ONCE, MOST_AT_ONCE),
        drafts=settings.drafts if settings.speculation else 0,
        has_links=served.canary.has_links,
        separator=separator,
        is_fast=is_fast,
        preempts=engine.preempts,
        penalizes_prompt=engine.penalizes_prompt,
        drafts_well=settings.speculation in (*served.canary.family.drafters, *engine.eager_drafters),
        known_drafts=(served.canary.kind, settings.speculation) == ("hybrid", "mtp"),
        hit_block=block_tokens(served) if caches_prefixes else None,
    )
    if profile.longest < LEAST_ROOM:
        raise Inconclusive(f"each request has room for only {profile.longest} tokens: give the server a longer context")
    return profile
