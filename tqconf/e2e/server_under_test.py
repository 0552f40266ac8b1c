"""What an end-to-end case is given: the server under test, and the ones to compare it with."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tqconf.canaries import Canary
from tqconf.outcomes.errors import HarnessError, Inconclusive, Refused, Violation
from tqconf.outcomes.measurements import note
from tqconf.servers.api import Server, Settings
from tqconf.servers.client import Client
from tqconf.servers.engines.base import ServingEngine, Workaround
from tqconf.servers.pool import DoesNotBoot
from tqconf.servers.server_spec import CONTROL, ServerSource, ServerSpec

ASSUMED_CONTEXT = 2048  # of a server that does not tell


class NoControl(Inconclusive):
    """There is no control, or it does not boot."""


def passing(check: Callable[["ServerUnderTest"], object]) -> Callable[["ServerUnderTest"], bool]:
    """Turn a check that raises a Violation into a question for `ask_control`."""

    def passes(served: "ServerUnderTest") -> bool:
        try:
            check(served)
        except Violation:
            return False
        return True

    return passes


@dataclass(frozen=True)
class ServerUnderTest:
    """A handle on a server. Its properties only read the spec; its methods may boot a server, which takes minutes."""

    source: ServerSource
    spec: ServerSpec

    @property
    def settings(self) -> Settings:
        return self.spec.settings

    @property
    def canary(self) -> Canary:
        assert self.spec.canary, "the case lacks Need.CANARY"
        return self.spec.canary

    @property
    def engine(self) -> ServingEngine:
        assert self.spec.engine, "the case lacks Need.TRAFFIC"
        return self.spec.engine

    def connect(self) -> Server:
        """Return the server. Call this anew after using another one, which may have taken its place on the GPU."""
        return self.source.get(self.spec)

    def http_client(self) -> Client:
        server = self.connect()
        assert isinstance(server, Client), "the case lacks Need.HTTP_SERVER"
        return server

    def context_length(self) -> int:
        return self.source.info(self.spec).context or self.settings.context or ASSUMED_CONTEXT

    def cache_tokens(self) -> tuple[int | None, bool]:
        """Return the most tokens that the cache holds, and whether that is exact.

        llama-server does not say whether its slots share their cells. They do if each has all of --ctx-size.
        """
        info, given = self.source.info(self.spec), self.settings.context
        if not info.slots_may_share:
            return info.capacity, True
        if isinstance(self.spec.source, str) or not (given and info.context):
            return info.capacity, False
        return info.context if info.context >= given else info.capacity, True

    def describe_cache_size(self) -> str:
        tokens, is_exact = self.cache_tokens()
        return f"{'' if is_exact else 'at most '}{tokens} tokens" if tokens else "an unknown number of tokens"

    @contextmanager
    def staying_alive(self) -> Iterator[None]:
        """Fail a case whose server is dead at its end, however right the answers were."""
        try:
            yield
        except (Refused, HarnessError):
            self.source.assert_alive(self.spec)
            raise
        self.source.assert_alive(self.spec)

    def find_control(self) -> "ServerUnderTest | None":
        """Return the control, or None if there is none or it does not boot: unquantized, a model may not fit.

        A control that has booted once does not boot again until it gets a question whose answer is not on record.
        """
        if self.spec.control is None:
            return None
        if not self.source.fits_with_control(self.spec):
            self.source.assert_alive(self.spec)  # its death would go unseen once it has made room
        try:
            if not self.source.has_booted(self.spec.control):
                self.source.get(self.spec.control)
        except DoesNotBoot as failure:
            note("control", failure)
            return None
        return ServerUnderTest(self.source, self.spec.control)

    def require_control(self) -> "ServerUnderTest":
        if (control := self.find_control()) is None:
            raise NoControl("the unquantized control does not boot, so there is nothing to compare with: see its log")
        return control

    def own_workaround(self) -> Workaround | None:
        """Return the setting that the server turned down by itself, where its control did not. Both have booted."""
        own = self.source.workaround_taken(self.spec)
        return own if self.spec.control and own != self.source.workaround_taken(self.spec.control) else None

    def with_control_changed(self, workaround: Workaround) -> "ServerUnderTest":
        assert self.spec.control
        recipe = workaround.apply(self.spec.control.recipe)
        control = ServerSpec.of(replace(recipe, name=f"{recipe.name}-{workaround.key}"), CONTROL)
        return replace(self, spec=replace(self.spec, control=control))

    def ask_control(self, passes: Callable[["ServerUnderTest"], bool | None]) -> bool | None:
        """Tell whether the control passes a check. Return None if there is no control, or it cannot answer."""
        if self.spec.is_control:
            return False  # the check has just failed on it
        try:
            control = self.find_control()
            return passes(control) if control else None
        except HarnessError as failure:
            note("control", failure)
            return None
