"""Random schedules: admit, chunk, share a prefix, draft, reject, finish, reuse pages."""

from typing import Any

import pytest

from tqconf.attention.drivers import Drivers
from tqconf.plugin.markers import needs, requirement
from tqconf.spec.attention import EngineConfig, Layer
from tqconf.spec.needs import Need

from .scheduler import play_schedules

gpu = needs(Need.GPU)


@requirement("ENG-11")
@pytest.mark.parametrize(
    ("speculation", "scripts"), [("ngram", 5), pytest.param(None, 60, marks=gpu), pytest.param("ngram", 60, marks=gpu)]
)
def test_any_schedule(drivers: Drivers, speculation: Any, scripts: int) -> None:
    config = EngineConfig(Layer(query_heads=1, kv_heads=1), speculation=speculation, drafts=2)

    play_schedules(drivers, config, scripts=scripts, steps=8, shrinks=3 * scripts)
