"""Histories as a correct server would leave them, for tests to spoil."""

from dataclasses import replace

from tqconf.canaries.rule import continuation
from tqconf.canaries.vocabulary import name_of
from tqconf.traffic.check import check
from tqconf.traffic.history import Choice, Exchange, History
from tqconf.traffic.profile import Profile
from tqconf.traffic.schedule import Fields

HYBRID = Profile(
    frozenset(vars(Fields())), 16384, 34560, block=576, drafts=3, has_links=True, drafts_well=True, hit_block=576
)
DENSE = Profile(frozenset(vars(Fields())), 16384, 20352, block=64, hit_block=64)
SMALL = replace(DENSE, context=400, cache_tokens=400, at_once=4, block=16, preempts=False, hit_block=None)


def answered(request, tokens=None, finish="length", made=None, **more):
    tokens = continuation(request.context, request.max_tokens) if tokens is None else tokens
    prompt, made = len(request.context), len(tokens) if made is None else made
    usage = {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}
    return Exchange(request, {0: Choice(" ".join(map(name_of, tokens)), [finish])}, usage, **more)


def aspects(*exchanges, profile=HYBRID, **more):
    return [str(finding.aspect) for finding in check(History(list(exchanges), **more), profile)]
