import pytest

from tests.recipes.test_recipes import GPU, SAVES
from tqconf.spec.floors import Floors, SpeedFloor, read_floors, record_floors
from tqconf.text.bad_input import BadInput

OWN_FLOORS = """\
# the runner in the corner
[Ratios.SM120]
Over_Control = 0.8

[[Speeds]]
Card = "rtx 5090 laptop"
recipe = "Mine"
workload = "shallow x1"
Tokens_Per_Second = 50  # after the new fan
"""


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_own_floors_come_first_and_keep_their_comments(tmp_path, save):
    (path := tmp_path / "floors.toml").write_bytes(save(OWN_FLOORS))
    new = [SpeedFloor(card=GPU.name, recipe="mine", workload=f"shallow x{n}", tokens_per_second=60 * n) for n in (1, 2)]

    record_floors(path, new)

    floors = Floors.of(read_floors(path), 120)
    assert (floors.ratio("over_control"), floors.ratio("decode_over_copy", "4bit_nc")) == (0.8, 0.019)
    assert [floors.speed(GPU.name, "mine", floor.workload).tokens_per_second for floor in new] == [60, 120]
    assert floors.speed(GPU.name, "sm120-qwen3.6-27b-4bit_nc-mtp", "shallow x1").tokens_per_second == 23
    assert floors.speed("NVIDIA GeForce RTX 5090", "sm120-qwen3.6-27b-4bit_nc-mtp", "shallow x1") is None
    assert path.read_text().count("#") == 2


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("recipe =", "recipes =", "did you mean recipe"),
        ("SM120", "sm12", "unknown key"),
        ("50 ", "-1 ", "greater than 0"),
    ],
)
def test_bad_floors_get_one_line(tmp_path, old, new, cause):
    (path := tmp_path / "floors.toml").write_text(OWN_FLOORS.replace(old, new))

    with pytest.raises(BadInput, match=cause):
        read_floors(path)


@pytest.mark.parametrize(("arch", "floor"), [(86, 0.34), (89, 0.35), (90, 0.45), (120, 0.35), (121, 0.35), (100, 0.35)])
def test_each_architecture_has_its_floor(arch, floor):
    assert Floors.of(None, arch).ratio("over_control") == floor
