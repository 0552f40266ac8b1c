"""What belongs to the machine is named, and is marked as no fault of the build."""

import pytest

from tests.diagnosis.logs import RUNNING, before
from tests.diagnosis.test_diagnose import CRASH, HEALTHY, LOGS, of

START = before(HEALTHY, "Resolved architecture")
RAISED = 'Traceback (most recent call last):\n  File "/vllm/v1/worker/a.py", line 9, in f\n'
ENDINGS = {
    RAISED + "RuntimeError: The NVIDIA driver on your system is too old (found version 12040).": "driver-too-old",
    RAISED
    + "RuntimeError: Error 803: system has unsupported display driver / cuda driver combination": "driver-mismatch",
    RAISED + "RuntimeError: Found no NVIDIA driver on your system.": "no-driver",
    RAISED + "ImportError: libcuda.so.1: cannot open shared object file: No such file or directory": "no-driver",
    RAISED + "RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable": "gpu-unavailable",
    RAISED + "ValueError: Free memory on device is less than desired GPU memory utilization": "gpu-memory-in-use",
    RAISED + "RuntimeError: Failed to find C compiler. Please specify via CC environment variable.": "no-c-compiler",
    f"a.c:5: fatal error: Python.h: No such file or directory\n{RAISED}CalledProcessError: gcc": "no-python-headers",
    RAISED + "FileNotFoundError: [Errno 2] No such file or directory: 'ninja'": "no-cuda-compiler",
    RAISED + "OSError: [Errno 28] No space left on device": "disk-full",
    RAISED + "OSError: [Errno 27] File too large": "file-size-limit",
    "serve.sh: line 2:  4242 File size limit exceeded(core dumped) vllm serve": "file-size-limit",
    "File size limit exceeded": "file-size-limit",
    RAISED + "OSError: [Errno 24] Too many open files": "open-files-limit",
    RAISED + "PermissionError: [Errno 13] Permission denied: '/.cache'": "permission-denied",
    RAISED + "OSError: [Errno 30] Read-only file system: '/root/.triton'": "permission-denied",
    RAISED + "OSError: [Errno 98] Address already in use": "port-in-use",
    "docker: Error response from daemon: Bind for 0.0.0.0:8000 failed: port is already allocated.": "port-in-use",
    "docker: Cannot connect to the Docker daemon. Is the docker daemon running?": "docker-unreachable",
    "docker: permission denied while trying to connect to the Docker daemon socket": "docker-unreachable",
    'docker: Error response from daemon: could not select device driver "" with capabilities': "docker-has-no-gpu",
}


@pytest.mark.parametrize("ending", ENDINGS, ids=ENDINGS.values())
def test_failure_of_the_machine_is_named(ending):
    for start in ("", START):
        fault = of(start + ending).cause.fault

        assert (fault.slug, fault.of_the_machine) == (ENDINGS[ending], True)


def test_old_driver_is_named_for_any_engine():
    ptx = "ggml-cuda.cu:97: CUDA error\nCUDA error: the provided PTX was compiled with an unsupported toolchain."

    for text in ((LOGS / "reported" / "old-driver.log").read_text(), RUNNING["llama"] + ptx):
        fault = of(text).cause.fault

        assert (fault.slug, fault.of_the_machine) == ("driver-too-old-for-ptx", True)


def test_machine_is_not_blamed_for_a_warning_or_for_what_follows_a_crash():
    warning = "WARNING 05-06 10:00:00 [a.py:9] Cannot save usage statistics: [Errno 13] Permission denied\n"

    assert of(RUNNING["vllm"] + warning).status == "clean"
    assert not of(warning + CRASH + RAISED + "OSError: [Errno 28] No space left on device").cause.fault.of_the_machine
