"""A log is clean only if it shows a server that came up and stayed up."""

import pytest

from tests.diagnosis.logs import LLAMA, LLAMA_NO_LEVELS, LLAMA_REFUSALS, RUNNING, RUST_FRONTEND, before, shown
from tests.diagnosis.test_diagnose import CRASH, HEALTHY, WHOLE_LINES, of
from tqconf.cli import diagnose as command

STATS = (
    "INFO 05-06 10:00:00 [loggers.py:9] Engine 000: Avg prompt throughput: 0.0 tokens/s, "
    "Avg generation throughput: {tokens} tokens/s, Running: 1 reqs\n"
)
RUST_STALL = (
    "INFO 05-06 10:00:00 [log_stats.rs:9] Avg prompt tput: 0.0 toks/s, "
    "Avg generation tput: 0.0 toks/s, Reqs Running: 1\n"
)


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


@pytest.mark.parametrize("ending", ["Terminated", "server-1 exited with code 0", "server-1 exited with code 143"])
def test_being_asked_to_stop_is_no_failure(ending):
    assert of(RUNNING["llama"] + ending).status == "clean"


@pytest.mark.parametrize(
    ("text", "why_inconclusive"),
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
def test_death_without_a_word_is_not_clean(text, why_inconclusive):
    assert (of(text).status, of(text).failure) == ("unknown", None)
    assert why_inconclusive in shown(text)


def test_error_is_forgiven_only_if_that_start_succeeds():
    start = before(HEALTHY, "Resolved architecture")
    error = "ERROR 05-06 10:00:00 [config.py:9] Failed to import an optional package\n"

    assert of(HEALTHY.replace(start, start + error)).status == "clean"
    assert of(start + error + HEALTHY).failure.lines == ["Failed to import an optional package"]


def test_failed_warm_up_is_not_forgiven_by_a_server_that_comes_up():
    start = before(LLAMA, "initializing slots")

    found = of(LLAMA.replace(start, start + "0.09.000.000 E llama_decode: failed to decode, ret = -3\n"))

    assert (found.status, found.failure.line) == ("unknown", start.count("\n") + 1)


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
