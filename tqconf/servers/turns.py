"""Let cases share each boot, where a server has to make room for the one that it is compared with.

Any case may ask the control, and a real model takes minutes to boot. So a case that needs a server which is not up
is paused, and later cases first go as far as they can. The boots are then those of the case that needs the most,
and not the sum of all. Each case has a thread to be paused in, and only one thread ever runs.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from threading import Semaphore, Thread

from tqconf.outcomes.measurements import Notes, resume_notes, take_notes
from tqconf.servers.client import Client
from tqconf.servers.pool import ServerPool
from tqconf.servers.server_spec import ServerSpec


class PausableCase:
    def __init__(self, name: str, body: Callable[[], None]) -> None:
        self.name = name
        self.waits_for: ServerSpec | None = None
        self.outcome: Future[None] = Future()
        self.notes = Notes()
        self._body = body
        self._resumed = Semaphore(0)
        self._paused = Semaphore(0)
        self._thread = Thread(target=self._run, daemon=True)  # an interrupt must not wait for it

    def advance(self) -> None:
        """Run the case until it ends or pauses."""
        resume_notes(self.notes)
        if self.waits_for:
            self._resumed.release()
        else:
            self._thread.start()
        self._paused.acquire()
        take_notes()

    def pause(self, waits_for: ServerSpec) -> None:
        """Hand control back to `advance`. The case's own thread calls this."""
        self.waits_for = waits_for
        self._paused.release()
        self._resumed.acquire()

    def _run(self) -> None:
        try:
            self._body()
            self.outcome.set_result(None)
        except BaseException as error:
            self.outcome.set_exception(error)
        self._paused.release()


class TurnTakingPool(ServerPool):
    _running: PausableCase | None = None

    def takes_turns(self, spec: ServerSpec) -> bool:
        """Tell whether the servers that a case on this one may ask are more than can be up at once."""
        asked = [spec, spec.control, spec.without_speculation() if spec.canary else None]
        return not self._fit(one.recipe for one in asked if one)

    def get(self, spec: ServerSpec) -> Client:
        while self._running and not self._is_settled(spec):
            for server in self._started.values():  # a death is this case's, and would go unseen after the pause
                if server.ready and not server.client.transport.is_control:
                    server.client.assert_alive()
            self._running.pause(spec)
        return super().get(spec)

    def finish(self, case: PausableCase, later: Iterable[PausableCase]) -> None:
        """Run a case to its end, and raise what it raised. The later cases use a server before it makes room."""
        while not self._advance(case):
            assert case.waits_for
            if not self._fit([*self._started, case.waits_for.recipe]):
                self._advance_all(later, case.waits_for)
            self._boot(case.waits_for)
        resume_notes(case.notes)
        case.outcome.result()

    def _is_settled(self, spec: ServerSpec) -> bool:
        """Tell whether `get` would answer without a boot."""
        server = self._started.get(spec.recipe)
        return spec in self._blamed or bool(server and server.ready and not server.client.transport.broken)

    def _advance_all(self, cases: Iterable[PausableCase], coming: ServerSpec) -> None:
        for case in cases:
            if not case.outcome.done() and (case.waits_for is None or self._is_settled(case.waits_for)):
                self._say(f"{case.name} runs ahead, before {coming.recipe.name} boots")
                self._advance(case)

    def _advance(self, case: PausableCase) -> bool:
        """Run a case for as long as it needs no boot, and tell whether it has ended."""
        if not case.outcome.done():
            self._running = case
            case.advance()
            self._running = None
        return case.outcome.done()
