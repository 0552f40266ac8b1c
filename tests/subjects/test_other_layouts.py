"""The kernel layer on layouts other than vLLM's: real ggml, and planted faults."""

import subprocess
from pathlib import Path

import pytest
import torch

from reference_kernels import ggml
from reference_kernels.spark import Spark
from tests import llama
from tests.support import ROOT, Ran, outcomes, tqconf
from tqconf.subjects.ggml.cache_types import allowed_values


@pytest.fixture(scope="module")
def build():
    return llama.llama_server().parents[1]


def preset_of(case):
    return case.partition("preset=")[2].partition("-")[0].rstrip("]")


def test_upstream_ggml_passes(build, tmp_path):
    """tests/long/ runs every pair."""
    ran = Ran(tmp_path, f"--tq-subject=ggml:{build}", "-k", "not test_pair or iq4_nl+f16 or q4_1+q5_0")

    assert ran.status == 0, ran.output
    assert [outcomes(ran.report, f"KER-{number}") for number in (4, 5, 7, 8, 11)] == [{"passed"}] * 5
    cases = [result["id"] for result in ran.report["results"]] + ran.report["scope"]["not_selected"]
    types = ["f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"]
    assert {preset_of(case) for case in cases if "test_ragged_batch" in case} == {"q8_0", "q4_0", "q8_0+q4_0"}
    assert {preset_of(case) for case in cases if "test_pair" in case} == {f"{k}+{v}" for k in types for v in types}
    subject = ran.report["subject"]
    assert (ran.report["scope"]["emulated"], subject["backend"]) == (False, "CPU")
    assert subject["types from"] == "llama-server --help"
    assert subject["unknown layouts"].startswith("iq4_nl: checked for")


PLANTED = {  # a part of a case's id: its outcome or symptom, and a part of its message
    "option[preset=q4_0-option=sinks]": ("crash", "ggml ended its process: GGML_ASSERT(planted) failed"),
    "option[preset=q4_0-option=soft_cap]": ("passed", ""),
    "is_declined[preset=q4_0+q5_0]": ("mismatch", "q4_0 keys and q5_0 values"),
    "is_declined[preset=q5_0+q4_0]": ("passed", ""),
    "is_declined[preset=bf16+q8_0]": ("crash", "with bf16 keys and q8_0 values, ggml ended its process: fattn.cu"),
    "is_declined[preset=f16+q8_0]": ("not-applicable", "declines to attend with f16 keys and q8_0 values"),
    "is_declined[preset=f16+q4_0]": ("passed", ""),  # declined for one head size only
    "is_declined[preset=q8_0+turbo5]": ("mismatch", "head size 256, batch of 1"),
    "is_declined[preset=turbo5+f16]": ("mismatch", "batch of 4"),
    "is_declined[preset=turbo5+turbo5]": ("passed", ""),
    "is_declined[preset=iq4_nl+f16]": ("too-lossy", "iq4_nl keys"),
    "is_declined[preset=f16+iq4_nl]": ("passed", ""),
    "or_declined[preset=loud4]": ("mismatch", "gain of loud4 values"),
    "or_declined[preset=q4_1]": ("wrong-bytes", "over the oracle's"),
    "finite_for_unusual_vectors[preset=q1_0]": ("non-finite", ""),
}


def test_each_fault_planted_in_ggml_fails_its_own_case(build, tmp_path):
    source = [Path(__file__).with_name("planted_ggml.c"), f"-I{build}/include"]
    real = [f"-L{build}/lib", f"-Wl,-rpath,{build}/lib,--no-as-needed,--allow-shlib-undefined", "-lggml", "-lggml-base"]
    subprocess.run(["cc", "-shared", "-fPIC", *source, "-o", "libggml.so", *real], cwd=tmp_path, check=True)
    (tmp_path / "libggml-base.so").symlink_to(build / "lib" / "libggml-base.so")
    selection = " or ".join(f"({' and '.join(part.split('='))})" for part in PLANTED)

    ran = Ran(tmp_path, f"--tq-subject=ggml:{tmp_path}", "-k", selection, "suites/kernels")

    for part, (end, words) in PLANTED.items():
        (result,) = [result for result in ran.report["results"] if result["id"].endswith(part)]
        assert (result["symptom"] or result["outcome"], words in result["message"]) == (end, True), result
    assert ran.report["subject"]["not offered"] == "f16+q8_0"
    assert ran.report["subject"]["unknown layouts"].startswith("turbo5, iq4_nl, loud4")


def test_list_of_cache_types_may_take_several_lines():
    help_text = """-ctk,  --cache-type-k TYPE   KV cache data type for K
                             allowed values: f16, q8_0,
                             turbo3_tcq
                             (default: f16)
--cache-type-k-draft TYPE    allowed values: only_drafts
-ctv,  --cache-type-v TYPE   allowed values: f16, vbr
"""

    assert allowed_values(help_text) == ["f16", "q8_0", "turbo3_tcq", "vbr"]


@pytest.mark.parametrize(
    ("arguments", "status", "complaint"),
    [
        (["--tq-subject=ggml:{empty}"], 2, "there is no libggml-base.so"),
        (["--tq-subject=ggml:{build}", "-m", "sm120"], 3, "has no CUDA backend"),
        (["--tq-subject=ggml:{build}", "-m", "sm120", "--tq-device=cpu"], 2, "cannot be emulated"),
    ],
)
def test_what_cannot_be_tested_gets_no_pass(build, tmp_path, arguments, status, complaint):
    done = tqconf("run", *(argument.format(build=build, empty=tmp_path) for argument in arguments))

    assert done.returncode == status
    assert complaint in done.stdout + done.stderr


def test_own_layouts_pass_and_their_faults_fail(tmp_path):
    ran = Ran(tmp_path, "--tq-subject=tests.planted_rows:Rows", "-k", "distortion or padding or vectors", cwd=ROOT)

    failed = {}
    for result in ran.report["results"]:
        assert result["outcome"] in ("passed", "failed"), result
        if result["outcome"] == "failed":
            failed.setdefault(preset_of(result["id"]), set()).add(result["fault"] or result["symptom"])
    assert failed == {
        "narrow": {"turbo4-narrow-levels"},
        "spark_15": {"spark-outliers-drop-coordinates"},
        "stub": {"ggml-stub-encoder"},
        "shifted": {"wrong-bytes", "too-lossy"},
        "rescaled": {"wrong-bytes"},
    }


@pytest.mark.parametrize(
    ("name", "block", "block_bytes"),
    [
        ("turbo2", 128, 34),
        ("turbo2", 32, 10),
        ("turbo3", 128, 50),
        ("turbo3", 32, 14),
        ("turbo4", 128, 66),
        ("turbo4", 128, 68),
        ("q5_0", 32, 22),
        ("q4_1", 32, 20),
        ("q5_1", 32, 24),
        ("bf16", 1, 2),
    ],
)
def test_each_forks_block_has_the_error_of_theory(name, block, block_bytes):
    codec, x = ggml.codec(name, block, block_bytes, 256), torch.randn(500, 256, generator=torch.manual_seed(0)).double()

    rows = codec.encode(x)

    assert rows.shape == (500, 256 // block * block_bytes)
    assert float((codec.decode(rows) - x).square().mean()) == pytest.approx(codec.distortion, rel=0.05)
    assert ggml.codec(name, block, block_bytes + 5, 256) is None


def test_spark_slot_has_its_norm_at_an_odd_offset():
    slots = [Spark(128, 0), Spark(128, 0, tuple(range(19))), Spark(256, 0, tuple(range(38)))]

    assert [(slot.norm_at, slot.size) for slot in slots] == [(64, 128), (93, 128), (185, 256)]


def test_kernel_in_cuda_cpp_is_not_blamed_where_only_triton_is_compiled(tmp_path):
    ran = Ran(tmp_path, "--tq-subject=tests.planted_kernels:InCudaCpp", "-k", "compile and 3bit", cwd=ROOT)

    assert outcomes(ran.report) == {"unsupported"}
