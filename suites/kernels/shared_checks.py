"""The checks that the cases of a whole build share with those of one deployment."""

from dataclasses import replace
from typing import Any

import torch

from tqconf.attention.checks.output import deviation
from tqconf.attention.compiling import compile_kernels
from tqconf.attention.drivers import Drivers
from tqconf.outcomes.measurements import assert_at_most, note
from tqconf.spec.architectures import architecture
from tqconf.spec.attention import Layer
from tqconf.subjects.process import SubjectProcess

TOKENS = 64
OPTIONS: dict[str, Any] = {
    "soft_cap": 2.0,
    "alibi_slopes": (0.5, 0.25, 0.125, 0.0625),
    "window": 9,
    "sinks": (8.0, 3.0, 12.0, 4.0),
}


def assert_compiles_and_fits(compiler_process: SubjectProcess, layer: Layer, arch: int) -> None:
    kernels = compiler_process.call(compile_kernels, layer)

    for k in kernels:
        note(k.kernel, f"{k.registers} registers, {k.spilled_bytes} B spilled, {k.shared_bytes} B shared")
    limit = 1024 * architecture(arch).shared_kb
    for k in kernels:
        assert_at_most(f"shared memory of {k.kernel}", k.shared_bytes, limit, "too-big")


def assert_gaussian_distortion(drivers: Drivers, layer: Layer) -> None:
    """Keys have deviations from 1/4 to 64, as different models' have."""
    driver = drivers.kernels(layer)
    sizes = torch.tensor([0.25, 1, 4, 16, 64], device=drivers.device)[torch.arange(TOKENS) % 5, None, None]
    keys, values = (driver.inputs.vectors(TOKENS) * sizes).to(driver.layer.dtype), driver.inputs.vectors(TOKENS)

    slots = driver.store(keys, values)

    driver.format.assert_distortion(slots, keys, values)


def assert_applies_option(drivers: Drivers, preset: str, option: str) -> None:
    driver = drivers.kernels(replace(Layer(preset), **{option: OPTIONS[option]}))
    queries, (context,) = driver.inputs.queries(1), driver.contexts([37])

    output = driver.decode(queries, [context])

    found = deviation(output, driver.format.expect(queries, context, driver.layer))
    if deviation(output, driver.format.expect(queries, context, Layer(preset))).acceptable:
        found.check("option-ignored", f"the output equals attention without {option}")
    found.check()
