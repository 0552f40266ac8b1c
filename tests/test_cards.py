"""Choosing a card, from listings as nvidia-smi prints them."""

import pytest

from tqconf.outcomes import HarnessError
from tqconf.target import Target, check_ready, choose_card

LISTING = """\
0, GPU-aaaa, NVIDIA GeForce RTX 3090, 8.6, 580.65, 24576, 24000
1, GPU-bbbb, NVIDIA GeForce RTX 5090, 12.0, 580.65, 32607, 1024
2, GPU-cccc, NVIDIA GB10, 12.1, 580.65, [N/A], [N/A]
"""


@pytest.fixture(autouse=True)
def three_cards(tmp_path, monkeypatch):
    tool = tmp_path / "nvidia-smi"
    tool.write_text(f"#!/bin/sh\nprintf '%s' '{LISTING}'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(("option", "arch", "index"), [("auto", None, 0), ("auto", 120, 1), ("cuda:2", None, 2)])
def test_picks_the_card_that_fits(option, arch, index):
    assert choose_card(option, arch).index == index


@pytest.mark.parametrize("visible", ["1,0", "GPU-bb, GPU-aa"])
def test_numbers_follow_cuda_visible_devices(monkeypatch, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    assert choose_card("cuda:0", None).environment()["CUDA_VISIBLE_DEVICES"] == "1"


@pytest.mark.parametrize(
    ("option", "arch", "cause"),
    [("auto", 89, "needs an sm_89 GPU.*RTX 3090"), ("cuda:0", 120, "at cuda:0"), ("cuda:7", None, "no cuda:7")],
)
def test_another_card_is_no_substitute(option, arch, cause):
    with pytest.raises(HarnessError, match=cause):
        choose_card(option, arch)


def test_unified_memory_is_the_hosts():
    card = choose_card("auto", 121)

    assert card.unified
    assert 0 < card.free_bytes <= card.total_bytes


def test_busy_card_is_left_alone():
    with pytest.raises(HarnessError, match=r"1\.0 GiB free and this needs 4\.0 GiB"):
        check_ready(Target("reference", 120, choose_card("auto", 120)), processes=2)
