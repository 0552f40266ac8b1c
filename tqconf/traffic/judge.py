"""Give each case of traffic its outcome. A server's cases share one trial."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.outcomes.errors import HarnessError, Inconclusive, NotApplicable, Violation
from tqconf.outcomes.measurements import note
from tqconf.report.causes import counted
from tqconf.servers.server_spec import ServerSpec
from tqconf.traffic.explain import Explainer
from tqconf.traffic.findings import OF_CHATS, Aspect
from tqconf.traffic.probe import profile_of
from tqconf.traffic.schedule import SavedFailure
from tqconf.traffic.trial import Trial

REPLAYS = 5  # of a saved failure
_FIELD_OF = {Aspect.GRAMMAR: "structured_outputs", Aspect.LOGPROBS: "logprobs", Aspect.SALT: "cache_salt"}
_ALWAYS_SENT = {"model", "prompt", "max_tokens", "stream_options"}


def _why_not_applicable(trial: Trial, aspect: Aspect) -> str | None:
    profile = trial.profile
    if aspect in OF_CHATS and profile.no_chat:
        return profile.no_chat
    if aspect is Aspect.FINE_POINTS and not profile.has_fine_points:
        return "the server lacks vLLM's additions to the chat API"
    if aspect is Aspect.REASONING and not profile.chat_format.reasoning:
        return "the server has no reasoning parser whose format a canary speaks"
    if aspect in (Aspect.TOOL_CALLS, Aspect.TOOL_STREAMS) and not profile.chat_format.calls:
        return "the server has no tool parser whose format a canary speaks"
    if aspect in (Aspect.JSON_SCHEMA, Aspect.JSON_OBJECT) and "structured_outputs" not in profile.fields:
        return "the server does not take structured_outputs"
    if aspect in _FIELD_OF and _FIELD_OF[aspect] not in trial.fields_served:
        return f"the server does not take {_FIELD_OF[aspect]}"
    if aspect is Aspect.BIAS and trial.fields_served.isdisjoint({"logit_bias", "allowed_token_ids", "min_tokens"}):
        return "the server takes no bias"
    if aspect is Aspect.STATE and not profile.has_links:
        return "this canary has no recurrent state"
    if aspect is Aspect.ONE_TOKEN_PROMPT and not (profile.has_links and profile.drafts):
        return "only a hybrid that speculates has a state that placeholder drafts can spoil"
    if aspect is Aspect.DRAFTS and not profile.drafts_well:
        return "the server has no drafter whose guesses are known"
    if aspect in (Aspect.PREFIX_HITS, Aspect.SHARED_PREFIX) and not profile.hit_block:
        return "the server's prefix cache is off, or it is not known what that has to keep"
    if aspect is Aspect.ORDER and not profile.policy:
        return "traffic cannot take all of the server's places, or it is not known how that serves its queue"
    if aspect is Aspect.METRICS and not profile.counts_traffic:
        return "the server does not count its tokens and answers, or may have other clients"
    if aspect is Aspect.IDLE and not trial.has_seen_load:
        return "the server does not tell how busy it is"
    return trial.lacks.get(aspect)


@dataclass
class Traffic:
    seed: int
    folder: Path  # for the saved failures
    is_fast: bool
    seconds: float  # that each server is kept under traffic, beyond one round
    saved: Path | None  # a failure to replay, in place of generated traffic
    judged: set[Aspect]  # by the run's cases
    say: Callable[[str], None]
    _explainers: dict[ServerSpec, Explainer | Exception] = field(default_factory=dict)

    def _run(self, served: ServerUnderTest) -> Explainer | Exception:
        try:
            trial = Trial(served, profile_of(served, is_fast=self.is_fast), self.judged)
            if self.saved:
                trial.run_saved(SavedFailure.read(self.saved).schedule, REPLAYS)
            else:
                trial.run_generated(self.seed, self.seconds, self.say)
        except (Violation, HarnessError) as failure:
            return failure
        return Explainer(trial, self.folder, self.say, self.saved)

    def _trial_without(self, aspect: Aspect | None, served: ServerUnderTest, case: str) -> Trial:
        """Return the server's trial, unless it has failed in this aspect. What cut it short fails each case."""
        if served.spec not in self._explainers:
            self._explainers[served.spec] = self._run(served)
        explainer = self._explainers[served.spec]
        if isinstance(explainer, Exception):
            raise explainer
        trial = explainer.trial
        if failure := trial.failures.get(aspect) or trial.failures.get(None):
            raise explainer.explained(failure, case)
        if not trial.is_whole:
            last = list(trial.failures.values())[-1].violation
            raise replace(last, message=f"The traffic ended early. {last}")
        return trial

    def assert_right(self, served: ServerUnderTest, aspect: Aspect, case: str) -> None:
        trial = self._trial_without(aspect, served, case)
        if not self.saved and (why := _why_not_applicable(trial, aspect)):
            raise NotApplicable(why)

    def assert_stays_fixed(self, served: ServerUnderTest, file: Path) -> None:
        """Replay a saved failure by itself, and judge the aspect in which it failed."""
        saved = SavedFailure.read(file)
        aspect = next((one for one in Aspect if str(one).lower() == saved.parameter("aspect")), None)
        replace(self, saved=file, _explainers={})._trial_without(aspect, served, saved.case)

    def assert_ran_short(self, served: ServerUnderTest, case: str) -> None:
        """Show by the server's own counters that the traffic has pressed it, and list what it has left untested."""
        trial = self._trial_without(None, served, case)
        if self.saved:
            return
        profile, counters = trial.profile, trial.counted
        offered = served.engine.fields_offered(served.http_client().transport)
        note("untested fields", " ".join(sorted(offered - trial.fields_served - _ALWAYS_SENT)) or "none")
        if profile.chat_format.calls and not profile.forces_calls:
            note(
                "untested in chats",
                "a required or named tool_choice, under which the canary's own format does not come",
            )
        note("requests", f"{trial.requests}, at most {trial.most_together} at once")
        note(
            "prompt tokens",
            f"{trial.computed} computed and {counters.cached} reused, in a cache of {profile.cache_tokens}",
        )
        note("preemptions", counters.preemptions)
        needed = {"prefix hit": counters.cached or not profile.hit_block}
        if served.settings.offloads:
            note("tokens loaded back from the host", counters.reloaded)
            needed["load from the offloaded cache"] = counters.reloaded
        if profile.can_run_short:
            needed |= {"preemption": counters.preemptions, "eviction": trial.computed > profile.cache_tokens}
        if missing := [name for name, seen in needed.items() if not seen]:
            raise Inconclusive(f"the server's counters show no {' and no '.join(missing)}, so that is untested")
        if not profile.preempts:
            raise NotApplicable("the server preempts no request, so its requests were made to fit its cache")
        if profile.has_windows:
            raise NotApplicable("sliding windows free their blocks, so traffic cannot run this cache short")
        if not profile.can_run_short:
            sizes = f"it reports {profile.cache_tokens} tokens, for {counted(profile.at_once, 'request')} at once"
            raise NotApplicable(f"traffic cannot run this cache short, so preemption is untested: {sizes}")
