"""Give each case of traffic its outcome. A server's cases share one trial, and each failure is shrunk and saved."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.outcomes.errors import HarnessError, Inconclusive, NotApplicable, Violation
from tqconf.outcomes.measurements import note
from tqconf.report.causes import counted
from tqconf.report.model import SAVED_TRAFFIC
from tqconf.servers.server_spec import ServerSpec
from tqconf.traffic.check import check
from tqconf.traffic.findings import Aspect
from tqconf.traffic.history import Exchange, History
from tqconf.traffic.probe import profile_of
from tqconf.traffic.schedule import SavedFailure, Schedule
from tqconf.traffic.shrink import OutOfTime, shrink
from tqconf.traffic.trial import Trial

SHRINKING_SECONDS = 120  # for all the failures of one server
REPLAYS = 5  # of a saved failure
CONTROL_REPLAYS = 2
_FIELD_OF = {Aspect.GRAMMAR: "structured_outputs", Aspect.LOGPROBS: "logprobs", Aspect.SALT: "cache_salt"}
_ALWAYS_SENT = {"model", "prompt", "max_tokens", "stream_options"}


def _why_not_applicable(trial: Trial, aspect: Aspect) -> str | None:
    profile = trial.profile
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
    if aspect is Aspect.IDLE and not trial.has_seen_load:
        return "the server does not tell how busy it is"
    return trial.lacks.get(aspect)


@dataclass
class Traffic:
    seed: int
    folder: Path  # for the saved failures
    is_fast: bool
    seconds: float  # that each server is kept under traffic, beyond one round
    saved: Schedule | None  # to replay, in place of generated ones
    say: Callable[[str], None]
    _trials: dict[ServerSpec, Trial | Exception] = field(default_factory=dict)
    _crashes: dict[ServerSpec, tuple[Violation, Path]] = field(default_factory=dict)
    _shrinking_seconds: dict[ServerSpec, float] = field(default_factory=dict)

    def _run(self, served: ServerUnderTest) -> Trial | Exception:
        try:
            trial = Trial(served, profile_of(served, is_fast=self.is_fast))
            if self.saved:
                trial.run_saved(self.saved, REPLAYS)
            else:
                trial.run_generated(self.seed, self.seconds, self.say)
        except (Violation, HarnessError) as failure:
            return failure
        return trial

    def _trial(self, served: ServerUnderTest, case: str) -> Trial:
        """Return the server's trial. What kept that from ending is the failure of each of its cases."""
        if served.spec not in self._trials:
            self._trials[served.spec] = self._run(served)
        trial = self._trials[served.spec]
        if isinstance(trial, Exception):
            raise trial
        if trial.crash:
            if served.spec not in self._crashes:
                violation, schedule = trial.crash
                self._crashes[served.spec] = self._explained(trial, case, violation, schedule)
            violation, path = self._crashes[served.spec]
            note(SAVED_TRAFFIC, path)
            raise violation
        return trial

    def _fails(self, trial: Trial, aspect: Aspect | None, schedule: Schedule, served: ServerUnderTest) -> bool:
        """Tell whether a replay goes wrong in this aspect. With None, tell whether it crashes the server."""
        try:
            _, history = trial.send(schedule, served)
        except Violation:
            return aspect is None
        findings = check(history, trial.profile)
        if history.load_after and history.load_after.cache_used > 0.5:  # it has leaked so much that it would stall
            served.http_client().transport.broken = True
        return any(finding.aspect is aspect for finding in findings)

    def _explained(
        self,
        trial: Trial,
        case: str,
        violation: Violation,
        schedule: Schedule,
        aspect: Aspect | None = None,
        history: History | None = None,
        culprit: Exchange | None = None,
    ) -> tuple[Violation, Path]:
        """Shrink and save a failure, and ask the control. Only the message changes, so that a baseline holds it."""
        served, start = trial.served, time.monotonic()
        spent = self._shrinking_seconds.get(served.spec, 0)
        is_worth_replays = served.spec.explains_failures and violation.symptom != "hang"

        def fails(smaller: Schedule) -> bool:
            with suppress(HarnessError):
                if spent + time.monotonic() - start < SHRINKING_SECONDS:
                    return self._fails(trial, aspect, smaller, served)
            raise OutOfTime

        def control_passes(control: ServerUnderTest) -> bool:
            return not any(self._fails(trial, aspect, schedule, control) for _ in range(CONTROL_REPLAYS))

        if is_worth_replays and not self.saved:
            self.say(
                f"{served.spec.name} fails under traffic, so its {len(schedule.requests)} requests are being shrunk"
            )
            schedule = shrink(schedule, history or History([]), culprit, fails)
        self._shrinking_seconds[served.spec] = spent + time.monotonic() - start
        message = f"{violation.message}. It takes {counted(len(schedule.requests), 'request')}"
        if is_worth_replays and (passes := served.ask_control(control_passes)) is not None:
            message += ", and an unquantized cache " + ("serves them rightly" if passes else "fails on them too")
        path = self.folder / (
            re.sub(r"[^\w+]+", "-", f"{served.spec.name}-{aspect or violation.symptom}") + ".traffic.json"
        )
        SavedFailure(case, violation.message, schedule).write(path)
        return replace(violation, message=message), path

    def _raise_failure(self, trial: Trial, aspect: Aspect, case: str) -> None:
        failure = trial.failures[aspect]
        drafts = ". The server speculates" if trial.profile.drafts else ""
        violation = Violation(aspect.symptom, f"{failure.finding}{drafts}", signature=failure.finding.company)
        arguments = failure.schedule, aspect, failure.history, failure.finding.exchange
        violation, path = self._explained(trial, case, violation, *arguments)
        note(SAVED_TRAFFIC, path)
        raise violation

    def _assert_whole(self, trial: Trial) -> None:
        if not trial.is_whole:
            finding = list(trial.failures.values())[-1].finding
            raise Violation(finding.aspect.symptom, f"the traffic ended early. {finding}")

    def assert_right(self, served: ServerUnderTest, aspect: Aspect, case: str) -> None:
        trial = self._trial(served, case)
        if aspect in trial.failures:
            self._raise_failure(trial, aspect, case)
        self._assert_whole(trial)
        if not self.saved and (why := _why_not_applicable(trial, aspect)):
            raise NotApplicable(why)

    def assert_ran_short(self, served: ServerUnderTest, case: str) -> None:
        """Show by the server's own counters that the traffic has pressed it, and list what it has left untested."""
        trial = self._trial(served, case)
        self._assert_whole(trial)
        if self.saved:
            return
        profile, counters = trial.profile, trial.counted
        offered = served.engine.fields_offered(served.http_client().transport)
        note("untested fields", " ".join(sorted(offered - trial.fields_served - _ALWAYS_SENT)) or "none")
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
        if not profile.can_run_short:
            sizes = f"it reports {profile.cache_tokens} tokens, for {counted(profile.at_once, 'request')} at once"
            raise NotApplicable(f"traffic cannot run this cache short, so preemption is untested: {sizes}")
