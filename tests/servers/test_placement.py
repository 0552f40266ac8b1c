"""Which GPUs a server gets, on a machine with one GPU of one model and three of another."""

import pytest

from tests import scripted_gpus
from tests.recipes.test_recipes import load
from tests.scripted_gpus import RTX_3090, RTX_5090, uuid_of
from tqconf.machine.gpus import choose_gpus, visible_gpus
from tqconf.servers.launcher import Launcher
from tqconf.servers.placement import device_for

MACHINE = [RTX_3090, RTX_5090, RTX_3090, RTX_3090]  # CUDA counts them 1, 0, 2, 3
VLLM, LLAMA, LUCEBOX = "sh serve m", "nice llama-server -m m.gguf", "nice dflash_server m.gguf"


def given_to(recipe, device="auto", arch=None):
    """Return the run's GPU and the server's variables."""
    chosen = choose_gpus(device_for(recipe, device, arch), arch)[0]
    return chosen, Launcher(chosen).command(recipe, 1).variables


@pytest.mark.parametrize(
    ("text", "indexes"),
    [
        (VLLM, [0]),
        (f"{VLLM} -tp 2", [0, 2]),
        (f"{VLLM} -pp 2", [0, 2]),
        (f"{VLLM} -dp 2 -ep", [0, 2]),
        (f"{VLLM} -pcp 3", [0, 2, 3]),
        (f"{VLLM} -tp 2 -dcp 2", [0, 2]),
        (f"{VLLM} -tp 2 --data-parallel-size 2", [1, 0, 2, 3]),
        (f"{VLLM} -dp 8 -dpl 2", [0, 2]),
        (LLAMA, [0]),
        (f"{LLAMA} -ts 1,1", [0, 2]),
        (f"{LLAMA} -sm row --tensor-split 3/1/1", [0, 2, 3]),
        (f"LLAMA_ARG_TENSOR_SPLIT=1,1 {LLAMA}", [0, 2]),
        (f"{LLAMA} -dev CUDA0 -devd CUDA1", [0, 2]),
        (f"{LLAMA} -sm none -mg 1", [0, 2]),
        (f"{LLAMA} -sm row", [1, 0, 2, 3]),
        (f"{LUCEBOX} --target-devices cuda:0,cuda:1", [0, 2]),
        (f"{LUCEBOX} --draft-gpu 1", [0, 2]),
    ],
)
def test_every_kind_of_parallelism_gets_its_gpus_and_like_ones_first(tmp_path, monkeypatch, text, indexes):
    scripted_gpus.install(monkeypatch, MACHINE)

    _, variables = given_to(load(tmp_path, text), arch=86)

    assert [gpu.index for gpu in visible_gpus(variables)] == indexes


def test_vllm_gets_numbers_that_cuda_and_nvml_agree_on_and_other_engines_get_uuids(tmp_path, monkeypatch):
    scripted_gpus.install(monkeypatch, MACHINE, CUDA_VISIBLE_DEVICES="0")

    (_, vllm), (_, llama) = (given_to(load(tmp_path, text)) for text in (VLLM, LLAMA))

    assert (vllm["CUDA_DEVICE_ORDER"], vllm["CUDA_VISIBLE_DEVICES"]) == ("PCI_BUS_ID", "1")
    assert llama["CUDA_VISIBLE_DEVICES"] == uuid_of(1)


@pytest.mark.parametrize(
    ("named", "user_variables", "options", "indexes"),
    [
        ("3,1", {}, {}, [3, 0]),
        (uuid_of(2), {}, {}, [2]),
        ("3", {}, {"device": "cuda:2"}, [2]),
        ("3", {}, {"arch": 120}, [1]),
        ("3", {"CUDA_VISIBLE_DEVICES": "2"}, {}, [2]),
        ("7", {}, {}, [1]),
    ],
)
def test_recipes_own_gpus_are_the_runs_unless_the_user_says_otherwise(
    tmp_path, monkeypatch, named, user_variables, options, indexes
):
    scripted_gpus.install(monkeypatch, MACHINE, **user_variables)

    chosen, variables = given_to(load(tmp_path, f"CUDA_VISIBLE_DEVICES={named} {LLAMA}"), **options)

    assert [gpu.index for gpu in visible_gpus(variables)] == indexes
    assert chosen.index == indexes[0], "the report names the GPU that served"
