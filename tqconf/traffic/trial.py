"""Put one server under traffic, and keep what all of its cases need to know."""

import random
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import chain, count, islice

from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.outcomes.errors import HarnessError, Violation
from tqconf.servers.api import Counters
from tqconf.traffic import generate, pressure, styles
from tqconf.traffic.agents import agent_sessions, fine_point_sessions
from tqconf.traffic.check import check
from tqconf.traffic.findings import OF_OPERATIONS, OF_THE_CHAT_API, Aspect, TrafficFinding
from tqconf.traffic.history import History
from tqconf.traffic.profile import USUAL_AT_ONCE, Profile
from tqconf.traffic.schedule import Request, Schedule
from tqconf.traffic.send import Sender
from tqconf.traffic.shrink import likely_parts

MOST_CROWDS = 4  # of each kind, until one brings a preemption
MOST_LEAKED = 0.15  # of the cache. A canary's is little larger than its longest request.
PROGRESS_SECONDS = 30
ORDER_REPLAYS = 2
_SENDS = count(random.SystemRandom().randrange(2**32))  # a running server may remember an earlier run


@dataclass(frozen=True)
class Failure:
    aspect: Aspect | None  # None for a crash or a hang
    violation: Violation
    schedule: Schedule
    suspects: list[list[Request]]  # parts of the schedule that may be enough to fail


@dataclass
class Trial:
    served: ServerUnderTest
    profile: Profile
    judged: Collection[Aspect]  # by the run's cases. A schedule that is only for another aspect is left out.
    failures: dict[Aspect | None, Failure] = field(default_factory=dict)  # the first of each aspect
    lacks: dict[Aspect, str] = field(default_factory=dict)  # optional features
    is_whole: bool = False  # whether every kind of schedule was sent
    requests: int = 0
    most_together: int = 0
    computed: int = 0  # tokens of prompts that were not in the cache
    counted: Counters = field(default_factory=Counters)
    fields_served: set[str] = field(default_factory=set)
    has_seen_load: bool = False

    def send(self, schedule: Schedule, served: ServerUnderTest | None = None) -> tuple[Schedule, History]:
        """Send a schedule, with prompts that the server has not seen. Return it as it was sent, and its history."""
        served = served or self.served
        schedule = schedule.varied(next(_SENDS))
        client = served.http_client()
        history = Sender(client, served.engine, served.canary).send(schedule)
        if history.load_after and history.load_after.cache_used > MOST_LEAKED:
            client.transport.broken = True  # so that the next requests get a new server, and do not stall
        return schedule, history

    def _tally(self, history: History) -> None:
        answered = [one for one in history.exchanges if one.choices]
        counted = history.counted or Counters()
        self.requests += len(history.exchanges)
        self.counted += counted
        self.computed += sum(len(one.request.context) for one in answered) - counted.cached
        self.fields_served.update(*(one.request.fields.given() for one in answered))
        self.has_seen_load |= history.load_after is not None
        for one in answered:
            together = sum(other.started <= one.started <= other.ended for other in answered)
            self.most_together = max(self.most_together, together)

    def _findings(self, schedule: Schedule, history: History) -> list[TrafficFinding]:
        """Check a history. Its order is told by the clients' clocks, so a fault in that has to show in replays too."""
        findings = check(history, self.profile)
        replays = (check(self.send(schedule)[1], self.profile) for _ in range(ORDER_REPLAYS))
        sends = chain([findings], replays)
        if Aspect.ORDER not in self.failures and all(Aspect.ORDER in (one.aspect for one in each) for each in sends):
            return findings
        return [finding for finding in findings if finding.aspect is not Aspect.ORDER]

    def run(self, schedule: Schedule) -> bool:
        """Send a schedule and check it. Tell whether to go on: a server that leaks would soon stall."""
        try:
            schedule, history = self.send(schedule)
            findings = self._findings(schedule, history)
        except Violation as crash:
            self.failures[None] = Failure(None, crash, schedule, [])
            return False
        self._tally(history)
        for finding in findings:
            if finding.aspect is Aspect.SHARED_PREFIX and self.profile.has_links:
                self.lacks[finding.aspect] = f"a hybrid need not keep a state where prompts part. {finding}"
            elif finding.aspect not in self.failures:
                message = f"{finding}. The server speculates" if self.profile.drafts else str(finding)
                violation = Violation(finding.aspect.symptom, message, signature=finding.company)
                suspects = list(likely_parts(schedule, history, finding.exchange)) if finding.exchange else []
                self.failures[finding.aspect] = Failure(finding.aspect, violation, schedule, suspects)
        has_failed = self.failures.keys() - {*OF_THE_CHAT_API, *OF_OPERATIONS}
        is_settled = has_failed and not self.served.spec.explains_failures  # one failure is enough for a variant
        return not (is_settled or Aspect.IDLE in self.failures)

    def _round(self, seeds: Iterator[int]) -> Iterator[Schedule]:
        """Yield one schedule of each kind. Hanging up comes last, since a server that mishandles it soon stalls."""
        profile = self.profile
        for kind in (generate.short_prompts, generate.reusing, generate.edges, generate.seeded, generate.long_prompts):
            yield kind(profile, next(seeds))
        yield generate.alone(profile, next(seeds))
        if profile.hit_block:
            yield generate.near_misses(profile, next(seeds))
        if profile.known_drafts:
            yield generate.drafting(profile, next(seeds))
        yield generate.sharing(profile, next(seeds))
        yield generate.mixed(profile, next(seeds), styles.MIXED)
        if profile.at_once >= USUAL_AT_ONCE:  # these are many requests, which only a large batch makes cheap
            yield generate.sampling(profile, next(seeds))
            yield generate.taking_over(profile, next(seeds))
            yield generate.bursts(profile, next(seeds))
        if profile.can_run_short:
            for style in styles.PREEMPTED:
                before = self.counted.preemptions
                for seed in list(islice(seeds, MOST_CROWDS)):
                    if self.counted.preemptions == before:
                        yield pressure.crowded(profile, seed, style)
            if profile.policy == "priority":
                yield pressure.outranked(profile, next(seeds))
            yield pressure.churning(profile, next(seeds))
            yield pressure.brimming(profile, next(seeds))
            flood = next(seeds)
            if not self.counted.preemptions:
                yield pressure.flooding(profile, flood)
        if not profile.no_chat:
            yield agent_sessions(profile, next(seeds))
        last = next(seeds)
        if profile.has_fine_points and Aspect.FINE_POINTS in self.judged:
            yield fine_point_sessions(profile, last)
        self.is_whole = True
        if profile.policy and Aspect.ORDER in self.judged:
            yield pressure.queueing(profile)
        yield generate.mixed(profile, last, styles.HANGING_UP)

    def run_generated(self, seed: int, seconds: float, say: Callable[[str], None]) -> None:
        """Send one round of schedules, and further rounds until so many seconds have passed."""
        seeds = generate.seeds(seed)
        start = said = time.monotonic()
        while not self.is_whole or time.monotonic() - start < seconds:
            for schedule in self._round(seeds):
                if not self.run(schedule):
                    return
                if seconds and (now := time.monotonic()) - said > PROGRESS_SECONDS:
                    said = now
                    wrong = ", ".join(map(str, self.failures)) or "nothing"
                    so_far = f"{self.requests} requests, {self.counted.preemptions} preemptions, wrong: {wrong}"
                    say(f"{self.served.spec.name}: {(now - start) / 60:.1f} of {seconds / 60:g} minutes, {so_far}")

    def run_saved(self, schedule: Schedule, tries: int) -> None:
        """Send a saved schedule until it fails, since timing varies."""
        if unfit := [one for one in schedule.requests if not one.fields.given().keys() <= self.profile.fields]:
            lacking = ", ".join(sorted(unfit[0].fields.given().keys() - self.profile.fields))
            raise HarnessError(f"this server does not take {lacking}, so the saved requests cannot be sent to it")
        if self.profile.no_chat and any(one.chat for one in schedule.requests):
            raise HarnessError(f"the saved chats cannot be sent: {self.profile.no_chat}")
        for _ in range(tries):
            if self.failures or not self.run(schedule):
                break
        self.is_whole = True
