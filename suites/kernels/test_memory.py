"""Where kernels read and write."""

import pytest
import torch

from tqconf.cards import GIB
from tqconf.catalog import requirement
from tqconf.drivers.bench import Bench
from tqconf.drivers.cache import Placement
from tqconf.drivers.lab import Lab
from tqconf.subjects.api import Layer


def assert_stores_and_decodes(bench: Bench, *, padding: int = 0) -> None:
    keys, values = bench.inputs.vectors(21), bench.inputs.vectors(21)
    slots = bench.store(keys, values, padding=padding)
    bench.assert_stored(slots, keys, values)
    bench.assert_decodes([slots, slots[:5]])


@requirement("KER-8")
@pytest.mark.parametrize("preset", ["k8v4", "4bit_nc", "3bit_nc"])
def test_padding_tokens_and_neighbours_are_left_alone(lab: Lab, preset: str) -> None:
    """The bench watches every other byte of the cache, guards around it and the output, and the inputs."""
    assert_stores_and_decodes(lab.bench(Layer(preset)), padding=6)


@requirement("KER-9")
@pytest.mark.needs("pages")
@pytest.mark.parametrize("preset", ["k8v4", "4bit_nc"])
def test_cache_beyond_4_gib(lab: Lab, preset: str) -> None:
    """Just past 4 GiB, a 32-bit offset wraps to the cache's start, so it is wrong without killing the process."""
    assert_stores_and_decodes(lab.bench(Layer(preset), Placement(slots_dtype=torch.int32, offset_bytes=4 * GIB)))


@requirement("KER-10")
@pytest.mark.needs("pages")
@pytest.mark.parametrize("preset", ["k8v4", "4bit_nc"])
def test_pages_with_gaps_between_them(lab: Lab, preset: str) -> None:
    assert_stores_and_decodes(lab.bench(Layer(preset), Placement(gap_bytes=512)))
