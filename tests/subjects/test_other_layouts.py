"""The kernel layer on layouts other than vLLM's: real ggml, and planted faults."""

import subprocess

import pytest
import torch

from reference_kernels import ggml
from reference_kernels.spark import Spark
from tests import llama
from tests.support import ROOT, Ran, outcomes, tqconf


@pytest.fixture(scope="module")
def build():
    return llama.llama_server().parents[1]


def test_upstream_ggml_passes(build, tmp_path):
    ran = Ran(tmp_path, f"--tq-subject=ggml:{build}")

    assert ran.status == 0, ran.output
    assert [outcomes(ran.report, f"KER-{number}") for number in (4, 5, 7, 8, 11)] == [{"passed"}] * 5
    assert {r["id"].partition("preset=")[2].partition("-")[0].rstrip("]") for r in ran.report["results"]} == {
        "q8_0",
        "q4_0",
        "q8_0+q4_0",
    }
    assert (ran.report["scope"]["emulated"], ran.report["subject"]["backend"]) == (False, "CPU")


def test_abort_is_one_failed_case(build, tmp_path):
    abort = 'void ggml_flash_attn_ext_add_sinks(void) { fputs("GGML_ASSERT(planted) failed", stderr); abort(); }'
    (tmp_path / "fault.c").write_text(f"#include <stdio.h>\n#include <stdlib.h>\n{abort}\n")
    real = [f"-L{build}/lib", f"-Wl,-rpath,{build}/lib,--no-as-needed,--allow-shlib-undefined", "-lggml"]
    subprocess.run(["cc", "-shared", "-fPIC", "fault.c", "-o", "libggml.so", *real], cwd=tmp_path, check=True)
    (tmp_path / "libggml-base.so").symlink_to(build / "lib" / "libggml-base.so")

    ran = Ran(tmp_path, f"--tq-subject=ggml:{tmp_path}", "-k", "(sinks or soft_cap) and q4_0")

    assert [r["outcome"] for r in ran.report["results"]] == ["passed", "failed"] * 2, ran.output
    assert "ggml ended its process: GGML_ASSERT(planted) failed" in ran.output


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
            preset = result["id"].partition("preset=")[2].partition("-")[0].rstrip("]")
            failed.setdefault(preset, set()).add(result["fault"] or result["symptom"])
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
