"""A Hypothesis state machine that plays scheduler. It writes a script, which is then played on a fresh engine."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import hypothesis
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from tqconf.attention.checks.steps import assert_matches_oracle
from tqconf.attention.drivers import Drivers
from tqconf.attention.engine_driver import EngineDriver
from tqconf.outcomes.errors import Inconclusive, Violation
from tqconf.spec.attention import EngineConfig
from tqconf.spec.properties import gate_settings

Call = tuple[str, tuple[object, ...]]  # a method of EngineDriver, and its arguments
Script = tuple[Call, ...]

CONTEXTS = st.sampled_from([0, 1, 15, 16, 33])
LONGEST_CHUNK = 129
CHUNKS = st.sampled_from([2, 7, 17, LONGEST_CHUNK])


class Scheduler(RuleBasedStateMachine):
    def __init__(self, config: EngineConfig, play: Callable[[Script], None]) -> None:
        super().__init__()
        self.config = config
        self.play = play
        self.script: list[Call] = []
        self.lengths: list[int] = []
        self.rejected = 0  # in the last step, which the host has not heard of yet

    def has_room(self) -> bool:
        return len(self.lengths) < self.config.max_requests

    @initialize(contexts=st.lists(CONTEXTS, min_size=1, max_size=2))
    def start(self, contexts: list[int]) -> None:
        for context in contexts:
            self.admit(context)

    @precondition(has_room)
    @rule(context=CONTEXTS)
    def admit(self, context: int) -> None:
        self.script.append(("prefill", ((context,),)))
        self.lengths.append(context)

    @precondition(has_room)
    @rule(data=st.data())
    def share_prefix(self, data: st.DataObject) -> None:
        request = data.draw(st.integers(0, len(self.lengths) - 1))
        block = self.config.layer.page_size
        self.script.append(("share_prefix", (request,)))
        self.lengths.append(self.lengths[request] // block * block)

    @precondition(lambda self: len(self.lengths) > 1)
    @rule(data=st.data())
    def finish(self, data: st.DataObject) -> None:
        request = data.draw(st.integers(0, len(self.lengths) - 1))
        self.script.append(("finish", (request,)))
        del self.lengths[request]

    @rule(data=st.data())
    def decode(self, data: st.DataObject) -> None:
        self._step([self.config.decode_len] * len(self.lengths), data)

    @rule(data=st.data())
    def mix(self, data: st.DataObject) -> None:
        choices = st.sampled_from([0, 1, self.config.decode_len]) | CHUNKS
        self._step([data.draw(choices) for _ in self.lengths], data)

    def _step(self, wanted: list[int], data: st.DataObject) -> None:
        drafts = self.config.decode_len - 1
        room = self.config.max_context - self.config.drafts
        counts: list[int] = []
        for length, count in zip(self.lengths, wanted, strict=True):
            counts.append(count if max(length, sum(counts)) + count <= room else 0)
        if not any(counts):
            return
        self.script.append(("step", (tuple(counts), self.rejected)))
        self.rejected = 0
        for request, count in enumerate(counts):
            verified = self.lengths[request] > 0 and count == drafts + 1
            if rejected := data.draw(st.integers(0, drafts)) if verified else 0:
                self.script.append(("reject", (request, rejected)))
            self.lengths[request] += count - rejected
            self.rejected = max(self.rejected, rejected)

    def teardown(self) -> None:
        self.play(tuple(self.script))


def _play(engine: EngineDriver, script: Script) -> Violation | None:
    engine.capture()
    for done, (method, arguments) in enumerate(script, start=1):
        try:
            result = getattr(engine, method)(*arguments)
            if method == "step":
                assert_matches_oracle(result)
        except Violation as violation:
            calls = "; ".join(f"{name}({', '.join(map(str, args))})" for name, args in script[:done])
            return replace(violation, message=f"{violation.message}; after {calls}")
    return None


def play_schedules(drivers: Drivers, config: EngineConfig, *, scripts: int, steps: int, shrinks: int) -> None:
    """Play random scripts. Raise the violation of the shortest failing one that `shrinks` more plays can find."""
    played: dict[Script, Violation | None] = {}

    def play(script: Script) -> None:
        nonlocal shrinks
        if script not in played and shrinks > 0 and any(method == "step" for method, _ in script):
            if any(played.values()):
                shrinks -= 1
            played[script] = _play(drivers.engine(config), script)
        if violation := played.get(script):
            raise violation

    machine: Any = hypothesis.seed(drivers.seed)(lambda: Scheduler(config, play))
    run_state_machine_as_test(machine, settings=hypothesis.settings(gate_settings(scripts), stateful_step_count=steps))
    if not played:
        raise Inconclusive("the generated schedules had no step: try another --tq-seed")
