"""Check a history. This is a pure function of it, and of what is known of the server."""

from collections.abc import Iterator
from dataclasses import replace

from tqconf.traffic.check_answers import check_answers
from tqconf.traffic.check_chats import may_be_the_models
from tqconf.traffic.check_order import check_order
from tqconf.traffic.check_sampling import check_sampling
from tqconf.traffic.check_speedups import WASTED_STEPS, check_cached_tokens, check_drafts, check_prefix_hits
from tqconf.traffic.findings import Aspect, TrafficFinding
from tqconf.traffic.history import History
from tqconf.traffic.profile import Profile

ENDLESS = 3000  # tokens: no server needs so many steps to notice that a client has left


def _idle(history: History) -> Iterator[TrafficFinding]:
    before, after = history.load_before, history.load_after
    if before and after and after.exceeds(before):
        load = f"{after.requests} are running or waiting, and {after.cache_used:.1%} of the cache is in use"
        yield TrafficFinding(Aspect.IDLE, f"after the last request has ended, {load}")
    requests = [exchange.request for exchange in history.exchanges]
    awaited = sum(one.max_tokens * one.fields.n for one in requests if one.hang_up_after_seconds is None)
    endless = [one.max_tokens for one in requests if one.hang_up_after_seconds is not None and one.max_tokens > ENDLESS]
    if endless and history.counted and history.counted.generated >= awaited + 0.9 * sum(endless):
        yield TrafficFinding(
            Aspect.IDLE, f"it has made {history.counted.generated} tokens, most of them for clients that had left"
        )


def _metrics(history: History, profile: Profile) -> Iterator[TrafficFinding]:
    """Hold the server's counters against what its clients have got, if none of them has left early."""
    served, counted = [one for one in history.exchanges if not one.refusal], history.counted
    if not profile.counts_traffic or counted is None or any(one.request.hangs_up for one in served):
        return
    answers = sum(len(one.choices) for one in served)
    unbilled = profile.drafts * sum(
        len(one.choices) for one in served if one.request.fields.stop
    )  # after a stop string
    for what, by_server, by_clients, spare in [
        ("generated tokens", counted.generated, sum(one.used("completion") for one in served), unbilled),
        ("prompt tokens", counted.prompted, sum(one.used("prompt") * one.request.fields.n for one in served), 0),
        ("finished answers", counted.finished, answers, 0),
    ]:
        if not by_clients <= by_server <= by_clients + spare:
            yield TrafficFinding(Aspect.METRICS, f"it counts {by_server} {what}, and its clients {by_clients}")
    if counted.looked_up > counted.prompted:
        what = (
            f"it counts {counted.looked_up} tokens as looked up in the prefix cache, of {counted.prompted} in prompts"
        )
        yield TrafficFinding(Aspect.METRICS, what)
    # Each verify step gives one token more than it accepts. Only an answer's last steps may be cut short.
    most = counted.generated + answers * WASTED_STEPS * (profile.drafts + 1)
    if counted.accepted > counted.drafted or counted.accepted + counted.drafted / max(profile.drafts, 1) > most:
        drafts = f"{counted.accepted} of {counted.drafted} drafts as accepted"
        yield TrafficFinding(Aspect.METRICS, f"it counts {drafts}, and only {counted.generated} tokens")


def check(history: History, profile: Profile) -> list[TrafficFinding]:
    """Return all that is wrong. An answer that is wrong in itself is left out of the checks across requests."""
    findings = [finding for exchange in history.exchanges for finding in check_answers(exchange, profile)]
    if any(finding.aspect is Aspect.TOKENS for finding in findings):  # the model is at fault, so blame no parser
        findings = [replace(one, aspect=Aspect.TOKENS) if may_be_the_models(one) else one for one in findings]
    wrong = {id(finding.exchange) for finding in findings}
    right = [one for one in history.exchanges if not (id(one) in wrong or one.refusal or one.request.hangs_up)]
    right = [one for one in right if not one.request.chat]  # the checks below know only answers that run to max_tokens
    findings += [*check_sampling(right, profile), *check_order(right, profile), *_idle(history)]
    findings += check_cached_tokens(history.exchanges, profile)
    if not wrong:
        findings += _metrics(history, profile)
    return [*findings, *check_prefix_hits(right, profile), *check_drafts(history, right, profile)]
