"""The tiny call of each kernel library. With no GPU, the real program runs on the CPU, and a made-up vLLM fails it."""

import os
import subprocess

import pytest

from tests import scripted_gpus
from tests.support import ROOT, vllm_python
from tqconf.deploy import machine_checks
from tqconf.machine.gpus import all_gpus
from tqconf.outcomes.errors import HarnessError
from tqconf.spec.target import Target
from tqconf.subjects import first_calls as module
from tqconf.subjects.first_calls import CALLING, WORKS, check_kernel_libraries, first_calls

PTX = "CUDA error: the provided PTX was compiled with an unsupported toolchain."
OPERATIONS = """
import torch

@torch.library.custom_op("_C::rms_norm", mutates_args=["out"])
def rms_norm(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> None:
    out.copy_(x)
"""
FLASH_ATTENTION = f"""
ERRORS = {{2: {PTX!r}, 3: "CUDA error: no kernel image is available for execution on the device"}}

def get_flash_attn_version():
    return 3

def flash_attn_varlen_func(fa_version, **others):
    raise RuntimeError(ERRORS[fa_version])
"""


def test_each_library_is_called_and_its_failure_is_the_machines_or_the_builds(tmp_path, monkeypatch):
    (backends := tmp_path / "vllm" / "v1" / "attention" / "backends").mkdir(parents=True)
    (tmp_path / "vllm" / "__init__.py").touch()
    (tmp_path / "vllm" / "_custom_ops.py").write_text(OPERATIONS)
    (backends / "fa_utils.py").write_text(FLASH_ATTENTION)
    monkeypatch.syspath_prepend(tmp_path)

    calls = first_calls(None, with_vllm=True)

    assert [call.outcome for call in calls] == ["works", "works", "build", "build", "machine"], calls
    assert "a wrong result" in calls[2].why
    assert "no kernel image" in calls[3].why
    assert "595" in calls[4].why


def test_real_vllm_takes_the_call_of_flash_attention():
    """Its own choice of version, on an emulated sm_120."""
    program = (
        "from tqconf.subjects.vllm import platform, tiny_calls;"
        "platform.emulate_gpu(120, 2**35); tiny_calls._call_vllm('cpu')"
    )
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}

    done = subprocess.run([vllm_python("0.35.0"), "-c", program], env=variables, capture_output=True, text=True)

    assert done.stdout.endswith(f"{CALLING}vLLM's FlashAttention\n{WORKS}\n"), done.stdout + done.stderr


@pytest.fixture
def failing(tmp_path, monkeypatch):
    """Return a function that makes a scripted GPU's call of a library run these lines."""

    def failing(lines, gpu=scripted_gpus.RTX_5090):
        scripted_gpus.install(monkeypatch, [gpu])
        (tmp_path / "calls.py").write_text(f"import os, sys, time\nprint({CALLING!r} + 'it')\n{lines}")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(module, "PROGRAM", "calls")
        return all_gpus()[0]

    return failing


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (f"raise RuntimeError({PTX!r})", "it cannot run on NVIDIA GeForce RTX 5090 with driver .*update the driver"),
        (f"print('CUDA error (flash.h:9): {PTX[12:]}', file=sys.stderr); os._exit(1)", "update the driver"),
        ("print('main.c:5:10: fatal error: Python.h: No such file or directory'); raise OSError", "python3-dev"),
        ("raise RuntimeError('Failed to find C compiler.')", "install gcc"),
    ],
    ids=["exception", "exit", "headers", "compiler"],
)
def test_fault_of_the_machine_stops_the_run(failing, lines, words):
    with pytest.raises(HarnessError, match=words):
        check_kernel_libraries(Target("vllm", 120, failing(lines)))


@pytest.mark.parametrize(
    ("lines", "seconds", "outcome"), [("os.abort()", 60, "build"), ("time.sleep(600)", 0.5, "unfinished")]
)
def test_any_other_end_is_left_to_the_cases(failing, lines, seconds, outcome):
    gpu = failing(lines)

    check_kernel_libraries(Target("vllm", 120, gpu), seconds)

    assert [call.outcome for call in first_calls(gpu, with_vllm=True, seconds=seconds)] == [outcome]


@pytest.mark.parametrize(
    ("free_mib", "level", "words"), [(32000, "problem", "update the driver"), (900, "warning", "no kernel was tried")]
)
def test_doctor_makes_the_calls_unless_a_server_may_need_the_memory(failing, monkeypatch, free_mib, level, words):
    failing(f"raise RuntimeError({PTX!r})", scripted_gpus.RTX_5090._replace(free_mib=free_mib))
    monkeypatch.setattr(machine_checks, "check_torch", lambda *given: [])

    assert [found for found, text in machine_checks.check_machine()[1] if words in text] == [level]
