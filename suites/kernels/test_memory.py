"""Where kernels read and write."""

import torch

from tqconf.attention.cache import Placement
from tqconf.attention.drivers import Drivers
from tqconf.attention.kernel_driver import KernelDriver
from tqconf.machine.gpus import GIB
from tqconf.plugin.markers import by_preset, large, needs, requirement
from tqconf.spec.attention import Layer
from tqconf.spec.needs import Need


def assert_stores_and_decodes(driver: KernelDriver, *, padding: int = 0) -> None:
    keys, values = driver.inputs.vectors(21), driver.inputs.vectors(21)
    slots = driver.assert_stores(keys, values, padding=padding)
    driver.assert_decodes([slots, slots[:5]])


@requirement("KER-8")
@by_preset("preset", ["k8v4", "4bit_nc", "3bit_nc"])
def test_padding_tokens_and_neighbours_are_left_alone(drivers: Drivers, preset: str) -> None:
    """The driver watches every other byte of the cache, guards around it and the output, and the inputs."""
    assert_stores_and_decodes(drivers.kernels(Layer(preset)), padding=6)


@requirement("KER-9")
@needs(Need.BLOCKS)
@by_preset("preset", ["k8v4", "4bit_nc"])
@large
def test_cache_beyond_4_gib(drivers: Drivers, preset: str) -> None:
    """Just past 4 GiB, a 32-bit offset wraps to the cache's start, so it is wrong without killing the process."""
    assert_stores_and_decodes(drivers.kernels(Layer(preset), Placement(slots_dtype=torch.int32, offset_bytes=4 * GIB)))


@requirement("KER-10")
@needs(Need.BLOCKS)
@by_preset("preset", ["k8v4", "4bit_nc"])
def test_pages_with_gaps_between_them(drivers: Drivers, preset: str) -> None:
    assert_stores_and_decodes(drivers.kernels(Layer(preset), Placement(gap_bytes=512)))
