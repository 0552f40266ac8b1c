"""Hypothesis as a gate needs it: seeded, with no deadline and no memory between runs."""

import tempfile
from collections.abc import Callable

import hypothesis
from hypothesis.configuration import set_hypothesis_home_dir

_home = tempfile.TemporaryDirectory(prefix="tqconf-hypothesis-")  # it would write into the current folder
set_hypothesis_home_dir(_home.name)


def gate_settings(examples: int) -> hypothesis.settings:
    return hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
    )


def check_property(test: Callable[[], None], *, examples: int, seed: int) -> None:
    hypothesis.seed(seed)(gate_settings(examples)(test))()
