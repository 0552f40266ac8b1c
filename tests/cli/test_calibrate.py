"""Which floors `tqconf calibrate` takes from a run. tests/long/test_servers.py has whole runs, with a real server."""

from dataclasses import replace

from tests.cli.test_bundle import CARD, timed
from tqconf.report.model import Result
from tqconf.spec.floors import Floors, read_floors, record_floors
from tqconf.speed.calibration import floors_of


def test_only_the_canary_with_ballast_gets_a_floor_that_a_loss_of_a_tenth_misses():
    small, large = timed("shallow x1", 100), timed("100K x1", 100)
    large = replace(large, facts=large.facts | {"ballast": "14.8 GiB of weights"})

    assert [floor.tokens_per_second for floor in floors_of([small, large])] == [85, 95]


def test_each_path_of_the_kernels_gets_a_floor_for_its_preset(tmp_path):
    speeds = {"store GB/s": 179, "store tokens/s": 2000, "decode GB/s": 66, "decode tokens/s": 1000}
    result = Result("case", "KER-16", "passed", facts={"card": CARD, "recipe": "kernels+k8v4"}, speeds=speeds)

    record_floors(tmp_path / "floors.toml", floors_of([result]))

    floors = Floors.of(read_floors(tmp_path / "floors.toml"), 86)
    assert [floors.speed(CARD, "kernels+k8v4", path).tokens_per_second for path in ("store", "decode")] == [1700, 850]
    assert floors.speed(CARD, "kernels+4bit_nc", "store") is None
