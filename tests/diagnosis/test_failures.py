"""Any way of failing is found, and the error that is shown is the cause."""

import json
import re

import pytest

from tests.diagnosis.logs import LLAMA, RUNNING, before, shown
from tests.diagnosis.test_diagnose import CRASH, HEALTHY, LOGS, WHOLE_LINES, named, of
from tests.support import tqconf
from tqconf.diagnosis import reading

REFUSED_OPERATION = (
    "ggml/src/ggml-backend.cpp:9: pre-allocated tensor ({tensor}) in a buffer (Vulkan0) "
    "that cannot run the operation (SET_ROWS)"
)


# For each log: its fault, what the answer must say, and what it must not.
ANSWERS = {
    "reported/llama-abort": ("no-flash-attention-kernel", "no kernel for this pair of cache types", "vLLM"),
    "reported/llama-flash-attention-off": ("quantized-values-need-flash-attention", "was turned off", "vLLM"),
    "reported/llama-does-not-load": (None, "line 16:\n\nllama_prepare_model_devices: LLAMA_SPLIT_MODE", "workaround"),
    "reported/llama-scratch": (None, "line 3:\n\nprepare: f16 dequant scratch reserve failed", "workaround"),
    "reported/llama-misspelt-type": ("cache-type-misspelt", "write turbo4,", "fork"),
    "reported/killed": ("process-killed", "host or its container ran out of memory", "TurboQuant"),
    "reported/other-cache-type": ("drafter-cache-type-refused", "TurboQuant is not in use", "TurboQuant has"),
    "reported/drafter-head-memory": ("drafter-head-out-of-memory", "own copy of lm_head", "NVFP4"),
    "reported/context-does-not-fit": ("context-does-not-fit", "lower --max-model-len to", "TurboQuant"),
    "reported/split-scratch-memory": ("split-scratch-out-of-memory", "outside the workspace", "long prompt"),
    "reported/long-prefill-memory": ("long-prefill-out-of-memory", "pinned --kv-cache-memory-bytes", "short chunk"),
    "provoked/rust-frontend-engine-killed": (None, "only that something else has failed", "workaround"),
    "provoked/llama-failed-assert": (None, "GGML_ASSERT(n_tokens_all <= cparams.n_batch) failed", "workaround"),
    "provoked/llama-segmentation-fault": (None, "Segmentation fault", "workaround"),
    "provoked/llama-illegal-instruction": (None, "Illegal instruction", "workaround"),
    "provoked/llama-no-file-no-levels": (None, "failed to open GGUF file", "workaround"),
    "provoked/llama-error-then-signal": (None, "line 13:\n\nllama_init_from_model: failed to init", "workaround"),
    "provoked/llama-unknown-flag": (None, "invalid argument: --fla", "workaround"),
    "provoked/llama-truncated-model": (None, "not within the file bounds", "workaround"),
}


@pytest.mark.parametrize("name", ANSWERS)
def test_failure_gets_its_answer_however_it_was_saved(name):
    slug, said, unsaid = ANSWERS[name]
    for save in WHOLE_LINES.values():
        text = save((LOGS / f"{name}.log").read_text())
        found, answer = of(text), shown(text)

        assert (found.status, found.cause and found.cause.fault.slug) == ("known" if slug else "unknown", slug)
        assert found.engine.name == ("llamacpp" if "llama" in name else "vllm")
        assert said in answer
        assert unsaid not in answer


ENDINGS = {
    "Killed": "process-killed",
    "[1]+  Killed                  ./serve.sh": "process-killed",
    "zsh: killed     ./serve.sh": "process-killed",
    "server-1 exited with code 137": "process-killed",
    "      Reason:       OOMKilled": "process-killed",
    "llm.service: Main process exited, code=killed, status=9/KILL": "process-killed",
    "ERROR 05-06 10:00:00 [a.py:4] Worker proc VllmWorker-0 died unexpectedly (exit code: -9)": "process-killed",
    "ERROR 05-06 10:00:00 [a.py:4] Engine core proc EngineCore_DP0 died unexpectedly, shutting down client.": None,
    "server-1 exited with code 139": None,
    "server-1 exited with code 1": None,
    "llm.service: Main process exited, code=dumped, status=6/ABRT": None,
    "Aborted (core dumped)": None,
    "Abort trap: 6": None,
    "Bus error": None,
    "Floating point exception": None,
    "[1]    4242 IOT instruction  ./serve.sh": None,
    "Fatal Python error: Aborted": None,
    "terminate called after throwing an instance of 'std::bad_alloc'": None,
    "a.cu:9: f: block: [0,0,0], thread: [1,0,0] Assertion `i < n` failed.": None,
    "D:\\a\\ggml\\src\\ggml-cuda\\ggml-cuda.cu:97: CUDA error": None,
    "/src/llama.cpp/src/llama-batch.cpp:12: fatal error": None,
    "[rank1]:[E506 10:00:00.1 ProcessGroupNCCL.cpp:9] something new": None,
    "[rank1]:[E ProcessGroupNCCL.cpp:9] something new": None,
    "[rank1]:[F ProcessGroupNCCL.cpp:9] something new": None,
    "[rank1]:[F506 10:00:00.1 ProcessGroupNCCL.cpp:9] something new": None,
    "radv/amdgpu: The CS has been cancelled because the context is lost.": None,
    "NVRM: GPU 0000:01:00.0: GPU has fallen off the bus.": "gpu-unavailable",
    "update_slots : failed to decode the batch, n_batch = 1, ret = 1": None,
    "0.09.000.000 E decode: something new": None,
    "libggml-base.so(ggml_print_backtrace+0x21f)[0x7f00]": None,
    "#3  0x00007f0000000003 in llama_decode () from libllama.so.0": None,
    "thread 'tokio-runtime-worker' (42) panicked at src/lib.rs:9:5:\nsomething new": None,
    "abort() has been called": None,
    "Faulting application name: llama-server.exe": None,
    'level=ERROR msg="runner ended" error="signal: killed"': "process-killed",
    "free(): invalid pointer": None,
    "Memory access fault by GPU node-1 (Agent handle: 0x5f00) on address 0x7f00.": None,
    "2026-05-06 10:00:00,123 - ERROR - something new": None,
    "triton.runtime.errors.OutOfResources: something new": None,
    "draft: invalid token -1": None,
    "llama-server exited with status code -1": None,
    "CRITICAL 05-06 10:00:00 [launcher.py:4] something new": None,
    'INFO:     127.0.0.1:4 - "POST /v1/completions HTTP/1.1" 500 Internal Server Error': None,
}


@pytest.mark.parametrize("ending", ENDINGS, ids=range(len(ENDINGS)))
def test_any_way_of_failing_is_found_even_before_a_restart(ending):
    for running in RUNNING.values():
        for after in ("", running):
            found = of(f"{running}{ending}\n{after}")

            assert found.failure.line == running.count("\n") + 1
            assert (found.cause and found.cause.fault.slug) == ENDINGS[ending]


def test_uncaught_exception_outranks_the_backtrace_that_comes_before_it():
    frames = (
        "#0  0x00007f01 in __GI___wait4 (pid=4)\n#1  0x00007f02 in ggml_print_backtrace () from libggml-base.so.0\n"
    )
    exception = (
        "terminate called after throwing an instance of 'std::out_of_range'\n  what():  vector::_M_range_check\n"
    )

    assert "vector::_M_range_check" in of(RUNNING["llama"] + frames + exception).failure.lines[-1]


def test_kill_is_the_cause_only_if_nothing_failed_before_it():
    unknown = re.sub("AssertionError: Workspace is locked.*", "AssertionError: something new", CRASH)

    found = of(unknown + "Killed\n")

    assert (found.cause, found.failure.lines[-1]) == (None, "AssertionError: something new")
    assert found.death.lines == ["Killed"]


def test_failed_capture_is_the_cause_only_if_nothing_failed_before_it():
    def raised(error):
        return f'Traceback (most recent call last):\n  File "/vllm/v1/worker/a.py", line 9, in capture\n{error}\n'

    capture = raised("torch.AcceleratorError: CUDA error: operation failed due to a previous error during capture")
    capture += "Search for `cudaErrorStreamCaptureInvalidated'\n"

    assert named(of(capture)) == ["graph-capture-invalidated"]
    assert named(of(raised("torch.OutOfMemoryError: CUDA out of memory.") + capture)) == ["out-of-memory"]


def test_failure_of_an_earlier_start_is_not_hidden_by_a_known_one():
    first = RUNNING["vllm"] + "Bus error\n"
    error = "ValueError: Free memory is less than desired GPU memory utilization\n"
    second = before(HEALTHY, "Resolved architecture") + error

    assert f"An earlier start had failed, at line {len(first.splitlines())}," in shown(first + second)
    assert "earlier start" not in shown(HEALTHY + second)


def test_aftermath_is_not_offered_as_the_cause():
    dump = "ERROR 05-06 10:00:00 [dump_input.py:9] Dumping scheduler stats: SchedulerStats()\n"

    assert "only that something else has failed" in shown(RUNNING["vllm"] + dump)
    assert of(RUNNING["vllm"] + dump + "TimeoutError: late").failure.lines == ["TimeoutError: late"]


@pytest.mark.parametrize(
    ("ending", "slug"),
    [
        ("ggml-cuda.cu:97: CUDA error\n0.09.000.000 E CUDA error: out of memory", "buffer-does-not-fit"),
        ("ggml-cuda.cu:97: CUDA error\nKilled", None),
        (REFUSED_OPERATION.format(tensor="cache_k_l3 (view)"), "backend-cannot-write-cache-type"),
        (REFUSED_OPERATION.format(tensor="blk.0.attn_q.weight"), None),
    ],
    ids=range(4),
)
def test_abort_is_named_by_its_reason(ending, slug):
    found = of(RUNNING["llama"] + ending)

    assert (found.status, named(found)) == (("known", [slug]) if slug else ("unknown", []))


def test_indented_traceback_is_read_to_its_exception():
    found = of('  Traceback (most recent call last):\n    File "vllm/v1/a.py", line 9, in f\n  TimeoutError\n  more')

    assert (found.engine.name, found.failure.lines[-1]) == ("vllm", "TimeoutError")


def test_pieces_change_nothing_in_a_log_with_levels(monkeypatch):
    whole = of(text := LLAMA * 20 + (LOGS / "provoked" / "llama-error-then-signal.log").read_text())
    monkeypatch.setattr(reading, "PIECE_BYTES", 1009)
    monkeypatch.setattr(reading, "OVERLAP_BYTES", 3000)

    assert of(text) == whole
    assert "n_seq_max" in text.splitlines()[whole.failure.line - 1]


def test_exit_codes_and_keys():
    empty = tqconf("diagnose", input="")
    failed = tqconf("diagnose", "--json", LOGS / "reported" / "other-cache-type.log")

    assert (empty.returncode, empty.stdout, empty.stderr.count("\n")) == (2, "", 1)
    assert "no server's log" in empty.stderr
    fields = json.loads(failed.stdout)
    assert (failed.returncode, fields["engine"], fields["cache_type"]) == (1, "vllm", "fp8_ds_mla")
    assert fields["turboquant"] is False
