"""The variables that a program gets, as a launch file changes them on the way to the server."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

# The variables that say where a server's program and libraries come from.
FINDS_CODE = re.compile(r"PATH|VIRTUAL_ENV|CONDA_PREFIX|PYTHON(PATH|HOME|USERBASE)|LD_\w+")


@dataclass(frozen=True)
class Environment:
    changes: Mapping[str, str | None] = field(default_factory=dict)  # what the file sets; None for what it takes away
    is_inherited: bool = False  # whether the other variables are those of the shell that runs tqconf
    unseen: str | None = None  # an unknown value that stands for any other variable, if a source is not at hand

    @property
    def variables(self) -> dict[str, str]:
        """Those that the file sets."""
        return {name: value for name, value in self.changes.items() if value is not None}

    def get(self, name: str) -> str | None:
        if name in self.changes:
            return self.changes[name]
        return self.unseen or (os.environ.get(name) if self.is_inherited else None)

    def inherits(self, name: str) -> bool:
        return self.is_inherited and name not in self.changes

    def changed(self, changes: Mapping[str, str | None]) -> "Environment":
        return replace(self, changes={**self.changes, **changes})

    def overridden(self, unseen: str) -> "Environment":
        """Return what is known once a source that is not at hand has set its variables, which may be any."""
        return replace(self, changes=dict.fromkeys(self.variables, unseen), unseen=unseen)
