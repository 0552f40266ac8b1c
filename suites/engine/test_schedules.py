"""Random schedules: admit, chunk, share a prefix, draft, reject, finish, reuse pages."""

from typing import Any

import pytest

from tqconf.catalog import requirement
from tqconf.drivers.lab import Lab
from tqconf.drivers.schedules import play_schedules
from tqconf.subjects.api import Deployment, Layer

gpu = pytest.mark.gpu


@requirement("ENG-11")
@pytest.mark.parametrize(
    ("speculation", "scripts"), [("ngram", 5), pytest.param(None, 60, marks=gpu), pytest.param("ngram", 60, marks=gpu)]
)
def test_any_schedule(lab: Lab, speculation: Any, scripts: int) -> None:
    deployment = Deployment(Layer(query_heads=1, kv_heads=1), speculation=speculation, drafts=2)

    play_schedules(lab.engine, deployment, scripts=scripts, steps=8, shrinks=3 * scripts, seed=lab.seed)
