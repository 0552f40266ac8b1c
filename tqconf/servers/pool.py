"""Servers are slow to boot, so cases share them, and as many as fit boot side by side."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from tqconf.outcomes.blame import blame_by_control
from tqconf.outcomes.errors import HarnessError, NotApplicable, Violation
from tqconf.servers.api import ServerInfo
from tqconf.servers.booting import BootWatch, TimeLimits
from tqconf.servers.client import Client
from tqconf.servers.engines.base import Recipe, Workaround
from tqconf.servers.launcher import Launcher
from tqconf.servers.memory_budget import MemoryBudget
from tqconf.servers.placement import gpus_of
from tqconf.servers.ports import HOST, reserve_port
from tqconf.servers.process import ServerProcess
from tqconf.servers.server_spec import ServerSource, ServerSpec
from tqconf.servers.transport import Transport

DEFAULT_SECONDS = 300  # of silence after a request; a first one can spend minutes compiling kernels
PROGRESS_SECONDS = 20
LAST_MOMENT_SECONDS = 0.5


class DoesNotBoot(HarnessError):
    """The server does not boot, and nothing shows that TurboQuant is to blame."""


class _OutOfTime(Violation):
    """A boot passed its limit, perhaps only because it had to fill the caches."""


@dataclass
class _Started:
    process: ServerProcess
    client: Client
    port: int
    ready: bool = False


class ServerPool(ServerSource):
    def __init__(
        self,
        launcher: Launcher,
        budget: MemoryBudget,
        wanted: Sequence[ServerSpec],
        logs: Path,
        limits: TimeLimits,
        say: Callable[[str], None],
    ) -> None:
        """Plan for the `wanted` servers, in that order. `say` gets a line for each step of a boot."""
        self._launcher = launcher
        self._budget = budget
        self._logs = logs
        self._limits = limits
        self._say = say
        self._started: dict[Recipe, _Started] = {}  # the least recently used first
        self._clients: dict[Recipe, Client] = {}  # of each server that has been ready, even if it was stopped since
        self._workarounds_taken: dict[Recipe, Workaround | None] = {}
        self._failures: dict[Recipe, Violation | DoesNotBoot | NotApplicable] = {}
        self._retried: set[Recipe] = set()
        self._blamed: dict[ServerSpec, Exception] = {}  # what a case gets in place of that server
        self._boots = 0
        recipes = list(dict.fromkeys(spec.recipe for spec in wanted))
        self._share = cache(budget.share)  # so that the plan stays as it is when a model's file arrives
        self._upcoming = [recipe for recipe in recipes if self._share(recipe) <= 1]
        self.capacity = min(map(budget.capacity, self._upcoming), default=1)  # for the largest of them
        self._say_what_fits(recipes)

    def begin_with(self, spec: ServerSpec) -> None:
        """Start this server and the next ones, if none has been started yet. Do not wait for them."""
        if self._boots == 0 and spec.recipe in self._upcoming:
            self._start_with_later_ones(spec.recipe)

    def make_way(self, still_wanted: Iterable[ServerSpec]) -> None:
        """If a server is waiting for room, stop those that are no longer wanted and start it. Do not wait for it."""
        if not (self._upcoming and self._launcher.boots_side_by_side):
            return
        self.assert_none_died()
        for recipe in self._started.keys() - {spec.recipe for spec in still_wanted}:
            self._stop(recipe)
        self._start_later_ones()

    @property
    def is_booting(self) -> bool:
        return not all(server.ready for server in self._started.values())

    def get(self, spec: ServerSpec) -> Client:
        self.assert_alive(spec)
        self._boot(spec)
        if spec in self._blamed:
            raise self._blamed[spec]
        self._started[spec.recipe] = server = self._started.pop(spec.recipe)
        server.client.transport.is_control = spec.is_control
        return server.client

    def fit_together(self, *specs: ServerSpec | None) -> bool:
        return self._fit(spec.recipe for spec in specs if spec)

    def has_booted(self, spec: ServerSpec) -> bool:
        return spec.recipe in self._clients and spec not in self._blamed

    def is_up(self, spec: ServerSpec) -> bool:
        server = self._started.get(spec.recipe)
        return bool(server and server.ready and not server.client.transport.broken)

    def info(self, spec: ServerSpec) -> ServerInfo:
        client = self._clients.get(spec.recipe)
        return (client and client.known_info) or super().info(spec)

    def assert_alive(self, spec: ServerSpec) -> None:
        if (server := self._started.get(spec.recipe)) and server.ready:
            server.client.assert_alive()

    def assert_none_died(self) -> None:
        """Fail if a server has died since the last case that used it. The last of them gets a moment to do so."""
        time.sleep(LAST_MOMENT_SECONDS)
        for server in self._started.values():
            if server.ready and not server.process.alive and not server.client.transport.is_control:
                server.client.assert_alive()

    def wait_for_boots(self) -> None:
        for booting in [recipe for recipe, server in self._started.items() if not server.ready]:
            self._wait(booting)

    def describe(self, spec: ServerSpec) -> dict[str, str]:
        return self._clients[spec.recipe].describe() if spec.recipe in self._clients else {}

    def workaround_taken(self, spec: ServerSpec) -> Workaround | None:
        return self._workarounds_taken.get(spec.recipe)

    def memory(self, spec: ServerSpec) -> int | None:
        return self._started[spec.recipe].process.memory()

    def close(self) -> None:
        for server in self._started.values():
            server.process.stop(wait=False)
        for recipe in list(self._started):
            self._stop(recipe)

    def _fit(self, recipes: Iterable[Recipe]) -> bool:
        """Tell whether these servers can all be up. Whether a single one fits is found when it is to boot."""
        shares = [self._share(recipe) for recipe in set(recipes)]
        return len(shares) == 1 or sum(shares) <= 1

    def _say_what_fits(self, recipes: Sequence[Recipe]) -> None:
        budget = self._budget
        for recipe in recipes:
            if not budget.capacity(recipe):
                self._say(f"no room for a server: {budget.describe(recipe)}")
            elif budget.gpu and not recipe.canary:  # whether it fits is for the engine to say
                for _, remark in recipe.engine.lint_on(recipe, gpus_of(recipe, budget.gpu)):
                    self._say(f"warning about {recipe.name}: {remark}")
        if not self._fit(self._upcoming):
            largest = min(self._upcoming, key=budget.capacity)
            why = budget.describe(largest) if largest.canary else "a real model runs alone"
            self._say(f"room for {self.capacity} of {len(self._upcoming)} servers at once, so they take turns: {why}")

    def _boot(self, spec: ServerSpec) -> None:
        """Bring the server up, or settle for the rest of the run whose fault it is that it does not boot."""
        recipe = spec.recipe
        if spec in self._blamed or self._try_boot(recipe):
            return
        is_settled = not isinstance(self._failures[recipe], Violation)
        control = None if is_settled or spec.control is None else spec.control.recipe
        control_boots = control is not None and (control in self._clients or self._try_boot(control))
        if isinstance(self._failures[recipe], _OutOfTime) and control_boots and recipe not in self._retried:
            self._retried.add(recipe)
            self._say(f"starting server {recipe.name} once more, now that its control has filled the caches")
            del self._failures[recipe]
            if self._try_boot(recipe):
                return
        self._blamed[spec] = self._blame(spec, control_boots=control_boots)

    def _blame(self, spec: ServerSpec, *, control_boots: bool) -> Exception:
        failure = self._failures[spec.recipe]
        if not isinstance(failure, Violation):
            return failure
        if isinstance(failure, _OutOfTime):
            if control_boots:
                return Violation(
                    "crash",
                    f"{failure}; its control boots, and this was a second try, with warm caches",
                    fault=failure.fault,
                    signature=failure.signature,
                )
            return DoesNotBoot(f"{failure}; no control has booted in time, so try a longer --tq-boot-timeout")
        if not spec.explains_failures:
            return failure
        if spec.control and isinstance(stopped := self._failures.get(spec.control.recipe), (DoesNotBoot, _OutOfTime)):
            return failure if control_boots else DoesNotBoot(f"{failure}; its control cannot tell why, since {stopped}")
        return blame_by_control(failure, control_passes=control_boots, if_shared=DoesNotBoot)

    def _try_boot(self, recipe: Recipe) -> bool:
        """Boot the server if it is not up, and tell whether that worked. A boot that failed is not tried again."""
        server = self._started.get(recipe)
        if server and server.ready and server.client.transport.broken:
            self._stop_failed(recipe)  # it has failed a case by crashing or hanging
        if not self._budget.capacity(recipe):
            self._failures[recipe] = DoesNotBoot(f"there is no room for the server: {self._budget.describe(recipe)}")
        if recipe not in self._started and recipe not in self._failures:
            self._start_with_later_ones(recipe)
        if not (recipe in self._started and self._started[recipe].ready):
            self.wait_for_boots()
        return recipe in self._started

    def _start_with_later_ones(self, recipe: Recipe) -> None:
        """Make room for a server and start it, and beside it as many of the next ones as fit."""
        while not self._fit([*self._started, recipe]):
            self._stop(next(iter(self._started)))
        self._start(recipe)
        self._start_later_ones()

    def _start_later_ones(self) -> None:
        while self._launcher.boots_side_by_side and self._upcoming and self._fit([*self._started, self._upcoming[0]]):
            self._start(self._upcoming[0])

    def _start(self, recipe: Recipe) -> None:
        self._upcoming = [other for other in self._upcoming if other != recipe]
        self._boots += 1
        port = reserve_port()
        process = ServerProcess(self._launcher.command(recipe, port), self._logs / f"{self._boots}-{recipe.name}.log")
        explain = partial(process.root_cause, recipe.engine.owned_by)
        transport = Transport(f"http://{HOST}:{port}", self._limits.silence, explain=explain)
        client = Client(transport, [recipe.engine], chat_only=not recipe.engine.has_completions)
        self._started[recipe] = _Started(process, client, port)
        self._say(f"starting server {recipe.name}; its log is {process.log}")

    def _wait(self, recipe: Recipe) -> None:
        server = self._started[recipe]
        process = server.process
        watch = BootWatch(process, self._limits)
        next_word = process.age + PROGRESS_SECONDS
        while not server.client.healthy():
            overdue = watch.overdue() if process.alive else None
            if overdue or not process.alive:
                self._give_up(recipe, overdue)
                return
            if problem := watch.unreachable(server.port):
                self._stop(recipe)
                self._failures[recipe] = DoesNotBoot(f"{problem} (log: {process.log})")
                return
            if process.age > next_word:
                next_word = process.age + PROGRESS_SECONDS
                self._say(f"{recipe.name} is booting ({watch}): {process.last_line}")
            time.sleep(0.2)
        if process.log_problem:  # the log also says whether the server turned a setting down
            self._stop_failed(recipe)
            return
        server.ready = True
        self._clients[recipe] = server.client
        self._workarounds_taken[recipe] = recipe.engine.workaround_taken(process.log.read_text("utf-8", "replace"))
        self._say(f"{recipe.name} is ready after {process.age:.0f} s")

    def _give_up(self, recipe: Recipe, overdue: str | None) -> None:
        process = self._started[recipe].process
        self._stop_failed(recipe)
        if recipe in self._failures:
            return
        if lack := recipe.engine.feature_lacked(recipe, process.log.read_text("utf-8", "replace")):
            self._failures[recipe] = NotApplicable(f"{lack} (log: {process.log})")
        else:
            cause, fault, error = process.root_cause(recipe.engine.owned_by)
            message = f"the server does not boot: {'; '.join(filter(None, [overdue, cause]))}"
            signature = ": ".join(filter(None, ["boot timeout" if overdue else "boot", error]))
            kind = _OutOfTime if overdue else Violation
            self._failures[recipe] = kind("crash", message, fault=fault, signature=signature)

    def _stop_failed(self, recipe: Recipe) -> None:
        """Stop a server that failed. If the machine is at fault, it would fail again, so it stays down."""
        process = self._started[recipe].process
        self._stop(recipe)
        try:
            process.root_cause()
        except HarnessError as problem:
            self._failures[recipe] = DoesNotBoot(str(problem))

    def _stop(self, recipe: Recipe) -> None:
        self._started.pop(recipe).process.stop()
