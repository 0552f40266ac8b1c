"""The public names for writing your own cases. docs/own-cases.md shows how to use them."""

from tqconf.attention.checks.steps import assert_matches_oracle
from tqconf.attention.drivers import Drivers
from tqconf.canaries.tasks import copy_task
from tqconf.e2e.copying import assert_copies, assert_copies_together
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.outcomes.errors import Inconclusive
from tqconf.outcomes.measurements import assert_at_least, assert_at_most, note
from tqconf.plugin.markers import by_preset, needs, requirement
from tqconf.spec.attention import EngineConfig, Layer
from tqconf.spec.needs import MinContext, Need

__all__ = [
    "Drivers",
    "EngineConfig",
    "Inconclusive",
    "Layer",
    "MinContext",
    "Need",
    "ServerUnderTest",
    "assert_at_least",
    "assert_at_most",
    "assert_copies",
    "assert_copies_together",
    "assert_matches_oracle",
    "by_preset",
    "copy_task",
    "needs",
    "note",
    "requirement",
]
