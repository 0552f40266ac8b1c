"""No crash is called clean, and no log gets another engine's or another cache type's fault."""

import json
import re

import pytest

from tests.diagnosis.test_diagnose import CRASH, HEALTHY, LOGS, WHOLE_LINES, named, of
from tests.support import tqconf
from tqconf.cli import diagnose as command
from tqconf.diagnosis import reading

LLAMA = (LOGS / "llama-healthy.log").read_text()
LLAMA_REFUSALS = (LOGS / "llama-healthy-refusals.log").read_text()
LLAMA_NO_LEVELS = (LOGS / "llama-healthy-no-levels.log").read_text(errors="replace")
RUST_FRONTEND = (LOGS / "provoked" / "rust-frontend-engine-killed.log").read_text()


def before(text, phrase):
    """Return the lines before the first that holds this phrase."""
    return text[: text.rindex("\n", 0, text.index(phrase)) + 1]


RUNNING = {
    "vllm": before(HEALTHY, "shutdown triggered"),
    "vllm-rust": before(RUST_FRONTEND, "engine disconnected"),
    "llama": before(LLAMA, "cleaning up before exit"),
    "llama-no-levels": before(LLAMA_NO_LEVELS, "cleaning up before exit"),
}


STATS = (
    "INFO 05-06 10:00:00 [loggers.py:9] Engine 000: Avg prompt throughput: 0.0 tokens/s, "
    "Avg generation throughput: {tokens} tokens/s, Running: 1 reqs\n"
)
RUST_STALL = (
    "INFO 05-06 10:00:00 [log_stats.rs:9] Avg prompt tput: 0.0 toks/s, "
    "Avg generation tput: 0.0 toks/s, Reqs Running: 1\n"
)
REFUSED_OPERATION = (
    "ggml/src/ggml-backend.cpp:9: pre-allocated tensor ({tensor}) in a buffer (Vulkan0) "
    "that cannot run the operation (SET_ROWS)"
)


def shown(text):
    return "\n\n".join(command._paragraphs(of(text)))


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


@pytest.mark.parametrize(
    "text", [LLAMA, LLAMA_REFUSALS, LLAMA_NO_LEVELS, *RUNNING.values(), HEALTHY * 2, LLAMA * 2], ids=range(9)
)
def test_healthy_log_is_clean(text):
    """Each of llama-server's logs holds requests that it refused."""
    assert {of(save(text)).status for save in WHOLE_LINES.values()} == {"clean"}


SLOT = "slot update_slots: id  0 | task 98 | "


@pytest.mark.parametrize(
    "line",
    [
        SLOT + "erased invalidated context checkpoint (pos_min = 691, pos_max = 691, n_tokens = 692, n_swa = 0)",
        SLOT + "failed to load prompt from cache",
        SLOT + "failed to truncate tokens with position >= 7 - clearing the memory",
        "decode: failed to find a memory slot for batch of size 512",
        "warmup: draft warmup decode failed: 1 (non-fatal)",
        "allocate: failed to allocate GPU hidden buffer for slot 0; using callback hidden fallback",
    ],
)
def test_what_llama_server_gets_over_is_clean_without_its_level(line):
    assert of(f"{RUNNING['llama-no-levels']}{line}\n").status == "clean"


def test_batch_that_never_finds_room_is_not_clean():
    lines = "decode: failed to find a memory slot for batch of size 1\n"
    lines += "srv    send_error: task id = 98, error: Context size has been exceeded.\n"

    assert "Context size has been exceeded" in of(RUNNING["llama-no-levels"] + lines).failure.lines[-1]


def test_long_step_that_ends_is_no_hang():
    assert of(RUNNING["vllm"] + STATS.format(tokens=0.0) + STATS.format(tokens=31.0)).status == "clean"


def test_refused_request_is_no_failure_of_the_server():
    lines = [
        "Error in preprocessing prompt inputs",
        "Traceback (most recent call last):",
        '  File "/opt/vllm/vllm/entrypoints/openai/serving_engine.py", line 9, in _validate_input',
        "ValueError: This model's maximum context length is 4096 tokens.",
    ]
    refusal = "".join(f"ERROR 05-06 10:00:00 [serving_chat.py:9] {line}\n" for line in lines)

    assert of(RUNNING["vllm"] + refusal).status == "clean"
    assert of(RUNNING["vllm"] + refusal.partition("last):\n")[2]).status == "clean"


def test_rust_frontend_is_clean_once_it_is_ready_and_after_a_restart():
    ready = before(RUST_FRONTEND, "HTTP response")
    stopped = RUNNING["vllm-rust"] + next(line for line in RUST_FRONTEND.splitlines(True) if "shutdown signal" in line)

    assert of(ready).status == of(stopped + ready).status == "clean"


def test_tail_of_a_healthy_log_is_clean():
    assert of(HEALTHY.partition("Application startup complete.")[2]).status == "clean"


def test_warning_from_a_request_shows_that_the_server_is_up():
    warning = "WARNING 05-06 10:00:00 [jit_monitor.py:9] Triton kernel JIT compilation during inference: a_kernel."

    assert of(warning).status == "clean"


def test_forks_own_lines_are_a_servers_log():
    found = of("slot create_check: id  0 | task 7 | created context checkpoint 2 of 32")

    assert (found.engine.name, found.doubt) == ("llamacpp", "the log ends in the middle of a request")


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
    "NVRM: GPU 0000:01:00.0: GPU has fallen off the bus.": None,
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


@pytest.mark.parametrize("ending", ["Terminated", "server-1 exited with code 0", "server-1 exited with code 143"])
def test_being_asked_to_stop_is_no_failure(ending):
    assert of(RUNNING["llama"] + ending).status == "clean"


@pytest.mark.parametrize(
    ("text", "doubt"),
    [
        (before(HEALTHY, "startup complete"), "before the server is up"),
        (HEALTHY + before(HEALTHY, "startup complete"), "before the server is up"),
        (before(LLAMA, "server is listening"), "before the server is up"),
        (before(LLAMA, "stop processing"), "middle of a request"),
        (before(LLAMA, "processing task"), "middle of a request"),
        (RUNNING["vllm"] + STATS.format(tokens=0.0), "no progress"),
        (RUNNING["vllm-rust"] + RUST_STALL, "no progress"),
        (RUNNING["vllm"] + HEALTHY, "had not shut down"),
        (RUNNING["llama"] + LLAMA, "had not shut down"),
    ],
    ids=range(9),
)
def test_death_without_a_word_is_not_clean(text, doubt):
    assert (of(text).status, of(text).failure) == ("unknown", None)
    assert doubt in shown(text)


def test_error_is_forgiven_only_if_that_start_succeeds():
    start = before(HEALTHY, "Resolved architecture")
    error = "ERROR 05-06 10:00:00 [config.py:9] Failed to import an optional package\n"

    assert of(HEALTHY.replace(start, start + error)).status == "clean"
    assert of(start + error + HEALTHY).failure.lines == ["Failed to import an optional package"]


def test_failed_warm_up_is_not_forgiven_by_a_server_that_comes_up():
    start = before(LLAMA, "initializing slots")

    found = of(LLAMA.replace(start, start + "0.09.000.000 E llama_decode: failed to decode, ret = -3\n"))

    assert (found.status, found.failure.line) == ("unknown", start.count("\n") + 1)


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


def test_turboquants_case_is_offered_only_for_its_own_failure():
    error = "AssertionError: Workspace is locked but allocation from '{file}.py:9:f' requires 9 MB"

    assert "tqconf repro workspace-locked" in shown(error.format(file="turboquant_attn"))
    assert "tqconf repro" not in shown(error.format(file="modular_kernel"))


@pytest.mark.parametrize(
    ("more", "reached"),
    [
        ("", ["verify-graph-drops-context", "verify-trusts-host-lengths"]),
        (", 'enforce_eager': True", ["verify-trusts-host-lengths"]),
        (", 'enforce_eager': True, 'async_scheduling': False", []),
        (", 'kv_cache_dtype': 'fp8'", []),
    ],
    ids=range(4),
)
def test_clean_log_points_to_check_if_its_latest_settings_reach_a_silent_fault(more, reached):
    cache = "" if "kv_cache_dtype" in more else ", 'kv_cache_dtype': 'turboquant_4bit_nc'"
    arguments = "'model': 'm', 'dtype': 'float16', 'max_num_seqs': 1, 'speculative_config': {'method': 'mtp'}"
    start = f"INFO 05-06 10:00:00 [a.py:9] non-default args: {{{arguments}{cache}{more}}}\n"
    for save in WHOLE_LINES.values():
        text = save(HEALTHY + start + "INFO:     Application startup complete.\n")

        assert (of(text).status, command._to_dict(of(text))["silent_faults"]) == ("clean", reached)
        assert ("tqconf check" in shown(text)) == bool(reached)


def test_clean_log_without_its_settings_asks_for_them():
    assert "does not show its settings" in shown(HEALTHY.partition("Application startup complete.")[2])
    assert "does not show its settings" in shown(HEALTHY.replace("'prompt_lookup_min': 1}}", ""))
    assert "tqconf check" not in shown(LLAMA) + shown(CRASH)


def test_words_of_a_prompt_are_no_failure():
    prompt = "Killed. Segmentation fault (core dumped) GGML_ASSERT(x) ValueError: CUDA out of memory"

    assert of(f"{RUNNING['vllm']}INFO 05-06 10:00:00 [logger.py:4] Received request: {prompt!r}").status == "clean"
    assert of(f"{RUNNING['llama']}0.09.000.000 D srv  log_server_r: request: {prompt!r}").status == "clean"


def test_turboquant_is_blamed_only_if_it_is_in_use():
    error = "NotImplementedError: The page size of the layer is not divisible by the maximum page size."
    start = before(HEALTHY, "Resolved architecture")
    other = start.replace("turboquant_4bit_nc", "fp8")

    assert of(start + error).cause.fault.slug == "pages-do-not-unify"
    assert of(other + error).cause is of(HEALTHY + other + error).cause is None
    assert "The cache type is fp8. TurboQuant is not in use." in shown(other + error)
    assert shown(error).startswith("The cause is unknown")
    assert "Only if TurboQuant is in use: pages-do-not-unify" in shown(error)


def test_another_backends_reason_is_not_turboquants():
    text = (LOGS / "signatures" / "sinks-refused.log").read_text()

    assert named(of(text.replace("TURBOQUANT: [attention sinks", "TURBOQUANT: [head_size"))) == []


def test_no_engine_gets_anothers_advice():
    illegal = "CUDA error: an illegal memory access was encountered"

    assert "cudagraph_mode" in shown(RUNNING["vllm"] + illegal)
    assert "workaround" not in shown(RUNNING["llama"] + illegal)
    assert "workaround" not in shown(RUNNING["vllm"] + "OSError: libcuda.so.1 not found")
    assert "workaround" not in shown("[server] listening on http://127.0.0.1:80\nggml/src/fattn.cu:9: fatal error")
    assert "workaround" not in shown('  File "/sglang/srt/a.py", line 1\nRuntimeError: CUDA out of memory')


def test_type_of_another_fork_is_not_a_misspelling():
    text = (LOGS / "reported" / "llama-misspelt-type.log").read_text().replace("turbo4_0", "turbo3_tcq")

    assert named(of(text)) == ["cache-type-not-in-build"]
    assert "this build's: turbo2, turbo3, turbo4" in shown(text)


def test_pieces_change_nothing_in_a_log_with_levels(monkeypatch):
    whole = of(text := LLAMA * 20 + (LOGS / "provoked" / "llama-error-then-signal.log").read_text())
    monkeypatch.setattr(reading, "PIECE_BYTES", 1009)
    monkeypatch.setattr(reading, "OVERLAP_BYTES", 3000)

    assert of(text) == whole
    assert "n_seq_max" in text.splitlines()[whole.failure.line - 1]


@pytest.mark.parametrize(
    "text",
    [
        "\n",
        (LOGS / "reported" / "not-a-log.log").read_text(),
        "error: You must be logged in to the server (Unauthorized)",
        "vllm serve model --kv-cache-dtype turboquant_4bit_nc",
        bytes(range(256)) * 9,
    ],
    ids=range(5),
)
def test_other_text_is_no_servers_log(text):
    assert not of(text).is_servers_log


def test_exit_codes_and_keys():
    empty = tqconf("diagnose", input="")
    failed = tqconf("diagnose", "--json", LOGS / "reported" / "other-cache-type.log")

    assert (empty.returncode, empty.stdout, empty.stderr.count("\n")) == (2, "", 1)
    assert "no server's log" in empty.stderr
    fields = json.loads(failed.stdout)
    assert (failed.returncode, fields["engine"], fields["cache_type"]) == (1, "vllm", "fp8_ds_mla")
    assert fields["turboquant"] is False
