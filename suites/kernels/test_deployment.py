"""The kernels, with the preset, dtype and heads of the deployment that `tqconf check` was given."""

from dataclasses import replace

import pytest

from tqconf.attention.deployed import real_layer
from tqconf.attention.drivers import Drivers
from tqconf.outcomes.errors import NotApplicable
from tqconf.plugin.markers import for_deployments, needs_no_start, requirement
from tqconf.plugin.state import Run
from tqconf.spec.deployment import Deployment
from tqconf.subjects.process import SubjectProcess

from .shared_checks import assert_applies_option, assert_compiles_and_fits, assert_gaussian_distortion

pytestmark = for_deployments


@requirement("KER-15")
def test_kernels_compile_and_fit(
    subject_process: SubjectProcess, drivers: Drivers, run: Run, deployment: Deployment
) -> None:
    assert_compiles_and_fits(subject_process, real_layer(deployment, drivers.settings_of(deployment)), run.target.arch)


@requirement("KER-5")
def test_distortion(drivers: Drivers, deployment: Deployment) -> None:
    layer = real_layer(deployment, drivers.settings_of(deployment))

    assert_gaussian_distortion(drivers, replace(layer, query_heads=2, kv_heads=2))


@requirement("KER-14")
@needs_no_start
@pytest.mark.parametrize("option", ["soft_cap", "alibi_slopes", "window"])
def test_scoring_option_of_the_model(drivers: Drivers, deployment: Deployment, option: str) -> None:
    if option not in drivers.settings_of(deployment).scoring_options:
        raise NotApplicable(f"no quantized layer of the model has {option}")

    assert_applies_option(drivers, deployment.preset, option)
