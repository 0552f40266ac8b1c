"""What tells one server of a run from another."""

from dataclasses import dataclass, replace

DRAFTS = 3


@dataclass(frozen=True)
class ServerSettings:
    preset: str | None  # None: an unquantized cache
    speculation: str | None = None

    @property
    def control(self) -> "ServerSettings":
        return replace(self, preset=None)

    @property
    def name(self) -> str:
        return "-".join(filter(None, [self.preset or "unquantized", self.speculation]))
