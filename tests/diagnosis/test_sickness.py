"""A server can be sick with no error line. The lines here have the forms of vLLM 0.35.0 and llama-server 9222."""

import json

import pytest

from tests.diagnosis.logs import RUNNING, shown
from tests.diagnosis.test_diagnose import CRASH, HEALTHY, LOGS, WHOLE_LINES, WRAPPED, named, of
from tests.support import tqconf
from tqconf.diagnosis import reading

NO_PROGRESS, NO_DRAFTS = (
    (LOGS / "reported" / f"no-{name}.log").read_text() for name in ("progress", "accepted-drafts")
)
LLAMA_NO_DRAFTS = (LOGS / "provoked" / "llama-no-accepted-drafts.log").read_text()
MTP = "".join(NO_PROGRESS.splitlines(True)[:3])
STUCK, RESTARTS, BARREN = ["request-makes-no-progress"], ["prefill-restarts-forever"], ["no-draft-accepted"]


def logged(second, text):
    hour, minute = (23 + (55 + second // 60) // 60) % 24, (55 + second // 60) % 60  # it passes midnight
    return f"(APIServer pid=1) INFO 08-16 {hour:02}:{minute:02}:{second % 60:02} [loggers.py:347] {text}\n"


def report(step, usage, *, prompt=0.0, tokens=0.0, running=1, waiting=0, engine=0, more=""):
    return logged(
        10 * step,
        f"Engine {engine:03}: Avg prompt throughput: {prompt} tokens/s, Avg generation throughput: {tokens} tokens/s, "
        f"Running: {running} reqs, Waiting: {waiting} reqs, Finished: 0 reqs, GPU KV cache usage: {usage:.1f}%{more}",
    )


def rust_report(step, usage):
    text = "Avg prompt tput: 0.0 toks/s, Avg generation tput: 0.0 toks/s, Reqs Running: 1, Waiting: 0, Finished: 0 reqs"
    return logged(10 * step, f"{text}, GPU KV cache used: {usage:.1f}%")


def drafts(step, accepted, drafted, engine=0):
    return report(step, 5, tokens=30.0, engine=engine) + logged(
        10 * step,
        "SpecDecoding metrics: Mean acceptance length: 1.00, Accepted throughput: 0.00 tokens/s, Drafted throughput: "
        f"9.00 tokens/s, Accepted: {accepted} tokens, Drafted: {drafted} tokens, Verified: {drafted} tokens",
    )


def each_step(lines, steps=60):
    return "".join(map(lines, range(steps)))


def slot(second, text, task=7):
    return f"{second // 60}.{second % 60:02}.000.000 I slot print_timing: id  0 | task {task} | {text}\n"


def llama_prefill(tokens_at, steps=60):
    lines = each_step(
        lambda n: slot(60 + 10 * n, f"prompt processing, n_tokens = {tokens_at(n)}, progress = 0.5"), steps
    )
    return (
        RUNNING["llama"] + slot(60, "processing task") + lines + slot(60 + 10 * steps, "stop processing: n_tokens = 9")
    )


BUSY = report(99, 9, tokens=30.0)
HEALTH_CHECK = "11.00.000.000 I srv  log_server_r: done request: GET /health 127.0.0.1 200\n"
CANCELLED = "11.00.000.000 W srv stop: cancel task, id_task = 7\n" + slot(660, "stop processing: n_tokens = 9")
WORKERS = "No available shared memory broadcast block found in 60 seconds."
# fmt: off
SICK = {
    "frozen": (MTP + each_step(lambda n: report(n, 40)), STUCK),
    "frozen, then well": (MTP + each_step(lambda n: report(n, 40)) + BUSY, STUCK),
    "never scheduled": (MTP + each_step(lambda n: report(n, 0, running=0, waiting=2)), STUCK),
    "frozen after a prefill": (MTP + each_step(lambda n: report(n, min(n, 20))), STUCK),
    "rust frontend": (MTP + each_step(lambda n: rust_report(n, 40)), STUCK),
    "workers hang": (MTP + each_step(lambda n: logged(60 * n, WORKERS), 5), STUCK),
    "slow cycles": (MTP + each_step(lambda n: report(n, n % 25 * 4)), RESTARTS),
    "cycles that count prompts": (MTP + each_step(lambda n: report(n, n % 10 * 11, prompt=900.0)), RESTARTS),
    "cycles with no prefix cache": (NO_PROGRESS.replace("caching': True", "caching': False"), STUCK),
    "one of two engines": (MTP + each_step(lambda n: report(n, 9, tokens=30.0) + report(n, 40, engine=1)), STUCK),
    "one of two containers": (each_step(lambda n: f"a-1 | {report(n, 40)}b-1 | {report(n, 9, tokens=30.0)}"), STUCK),
    "drafts stop being accepted": (MTP + each_step(lambda n: drafts(n, 70 * (n < 30), 100)), BARREN),
    "next to no draft": (MTP + each_step(lambda n: drafts(n, int(n % 15 == 9), 100)), BARREN),
    "drafts of one engine": (MTP + each_step(lambda n: drafts(n, 0, 100) + drafts(n, 70, 100, engine=1)), BARREN),
    "drafts in a tail": (each_step(lambda n: drafts(n, 0, 100)), BARREN),
    "nan": (MTP + report(1, 9, tokens=30.0, more=", Corrupted: 2 reqs"), ["nan-in-logits"]),
    "llama drafts": (LLAMA_NO_DRAFTS, BARREN),
    "llama repeats a chunk": (llama_prefill(lambda n: 2048 * (1 + n % 3)), STUCK),
    "llama is silent": (RUNNING["llama"] + slot(60, "processing task") + HEALTH_CHECK, STUCK),
    "llama's client gives up": (RUNNING["llama"] + slot(60, "processing task") + CANCELLED, STUCK),
}
WELL = {
    "idle": MTP + each_step(lambda n: report(n, 0, running=0)),
    "long prefill": MTP + each_step(lambda n: report(n, n)) + BUSY,
    "long prefill that goes on": MTP + each_step(lambda n: report(n, n)),
    "long prefill in coarse blocks": MTP + each_step(lambda n: report(n, n // 4)),
    "prefill that is put back once": MTP + each_step(lambda n: report(n, n % 30 * 3)) + BUSY,
    "embeddings": MTP + each_step(lambda n: report(n, n % 3 * 20, prompt=900.0)),
    "short stalls": MTP + each_step(lambda n: report(n, 40, tokens=float(n % 10 == 9))),
    "short stalls of two starts": (MTP + each_step(lambda n: report(n, 40), 12) + "INFO: Shutting down\n") * 2 + MTP,
    "idle engine beside a busy one": MTP + each_step(lambda n: report(n, 0, running=0, engine=1) + BUSY),
    "long compilation": MTP.replace("}}\n", "}}\n" + each_step(lambda n: logged(60 * n, WORKERS), 5)),
    "no nan": MTP + report(1, 9, tokens=30.0, more=", Corrupted: 0 reqs"),
    "few drafts": MTP + drafts(1, 0, 60),
    "few drafts accepted": MTP + each_step(lambda n: drafts(n, 5, 100)),
    "n-grams": NO_DRAFTS.replace("'mtp'", "'ngram'"),
    "n-grams in a tail": HEALTHY.partition("Application startup complete.")[2],
    "llama n-grams": LLAMA_NO_DRAFTS.replace("draft-simple", "ngram-mod"),
    "llama long prefill": llama_prefill(lambda n: 2048 * n),
    "llama that logs no decode": RUNNING["llama"] + slot(60, "processing task") + slot(61, "prompt done") + CANCELLED,
    "llama idle": RUNNING["llama"] + HEALTH_CHECK,
}
# fmt: on


@pytest.mark.parametrize("save", (WHOLE_LINES | WRAPPED).values(), ids=WHOLE_LINES | WRAPPED)
def test_reported_sickness_is_named_however_it_was_saved(save):
    assert of(save(NO_DRAFTS)).cause.fault.slug == "no-draft-accepted"
    assert of(save(NO_PROGRESS)).cause.fault.slug == "prefill-restarts-forever"


@pytest.mark.parametrize(("text", "slugs"), SICK.values(), ids=SICK)
def test_sick_server_is_named(text, slugs):
    found = of(text)

    assert (found.status, [finding.fault.slug for finding in found.of_kind("fault")]) == ("known", slugs)


@pytest.mark.parametrize("text", WELL.values(), ids=WELL)
def test_well_server_is_clean(text):
    assert of(text).status == "clean"


def test_engine_that_falls_silent_is_not_cleared_by_another():
    answer = '(APIServer pid=1) INFO:     127.0.0.1:4 - "POST /v1/completions HTTP/1.1" 200 OK\n'

    assert "no progress" in of(MTP + report(0, 40, engine=1) + BUSY + answer).why_inconclusive


def test_command_says_how_long_and_how_many():
    done = tqconf("diagnose", "--json", input=NO_PROGRESS)

    assert (done.returncode, json.loads(done.stdout)["cause"]["link"][-5:]) == (1, "52520")
    assert "11 minutes" in shown(NO_PROGRESS)
    assert "0 of 3,150" in shown(NO_DRAFTS)


def test_sickness_hides_no_error():
    assert named(of(NO_DRAFTS + CRASH))[0] == "no-draft-accepted"
    assert of(NO_DRAFTS + CRASH).cause.fault.slug == "workspace-locked-unchunked"
    assert all(words in shown(NO_DRAFTS + "Bus error") for words in ("Bus error", "no-draft-accepted"))


def test_pieces_change_nothing(monkeypatch):
    whole = of(text := SICK["one of two containers"][0] + SICK["drafts of one engine"][0])
    monkeypatch.setattr(reading, "PIECE_BYTES", 1009)
    monkeypatch.setattr(reading, "OVERLAP_BYTES", 3000)

    assert of(text) == whole
    assert named(whole) == STUCK + BARREN
