"""What an end-to-end case is given: the server under test, and the ones to compare it with."""

from dataclasses import dataclass
from typing import Protocol

from tqconf.checks.limits import note
from tqconf.outcomes import Refused
from tqconf.serving.api import Server
from tqconf.serving.client import Client
from tqconf.serving.pool import DoesNotBoot
from tqconf.serving.setups import GIVEN, Setup

ASSUMED_CONTEXT = 2048  # of a server that does not tell


class Servers(Protocol):
    together: bool  # whether a server and its control can be up at once

    def get(self, setup: Setup) -> Server: ...

    def describe(self, setup: Setup) -> dict[str, str]:
        """What the server says of its build, if it is up."""

    def memory(self, setup: Setup) -> int | None: ...


@dataclass(frozen=True)
class Served:
    servers: Servers
    setup: Setup
    is_control: bool = False

    @property
    def server(self) -> Server:
        """Ask anew after using another server, which may have taken this one's place on the card."""
        return self.servers.get(self.setup)

    @property
    def client(self) -> Client:
        """For a case that needs a server over HTTP."""
        server = self.server
        assert isinstance(server, Client)
        return server

    @property
    def label(self) -> str:
        """What its floors are kept under."""
        source = self.setup.source
        if isinstance(source, str):
            return self.server.facts.model
        return f"{source.name}+canary" if source.canary and self.setup.name == GIVEN else source.name

    @property
    def context(self) -> int:
        return self.server.facts.context or self.setup.context or ASSUMED_CONTEXT

    @property
    def control(self) -> "Served | None":
        """None also if it does not boot: unquantized, a real model may not fit the card."""
        if self.setup.control is None:
            return None
        try:
            self.servers.get(self.setup.control)
        except DoesNotBoot as failure:
            note("control", failure)
            return None
        return Served(self.servers, self.setup.control, is_control=True)

    def require_control(self) -> "Served":
        if (control := self.control) is None:
            raise Refused("the unquantized control does not boot")
        return control

    @property
    def without_speculation(self) -> "Served | None":
        setup = self.setup.without_speculation
        return Served(self.servers, setup) if setup else None
