"""A served case passes only on evidence, and what it cannot judge is neither a pass nor `unsupported`."""

import sys

import pytest

from tests import llama
from tests.e2e.test_llama_canary import SMALL, gguf, symptoms, url  # noqa: F401
from tests.faulty_proxy import drop_logprobs, proxy, replacing
from tests.support import ROOT, Ran, outcomes
from tqconf.canaries import CANARIES, dense
from tqconf.canaries.files import write_canary

pytestmark = pytest.mark.verdicts


def endings(ran):
    return {result["requirement"]: (result["outcome"], result["symptom"]) for result in ran.report["results"]}


def test_server_without_log_probabilities_needs_a_waiver_and_its_gpu_is_not_named(url, tmp_path):  # noqa: F811
    cases = "suites/e2e", "-m", "sm120", "-k", "is_active or first_and_last"
    with proxy(url, drop_logprobs) as silent:
        ran = Ran(tmp_path, f"--tq-server={silent}", *cases)
        found = ran.status, endings(ran)["E2E-5"], ran.report["scope"]["target"]
        waived = Ran(tmp_path, f"--tq-server={silent}", *cases, "--tq-assume-quantized")

    assert found == (3, ("error", "not-judged"), None)
    assert waived.status == 0, waived.output
    assert "sm120" not in waived.output.splitlines()[-1]
    assert "only assumed (--tq-assume-quantized)" in waived.output.splitlines()[-1]


def test_waiver_does_not_excuse_a_cache_that_is_seen_to_be_unquantized(gguf, tmp_path):  # noqa: F811
    with llama.running(gguf, "-c 400", tmp_path) as plain:
        ran = Ran(tmp_path, f"--tq-server={plain}", "suites/e2e", "-k", "is_active", "--tq-assume-quantized")

    assert symptoms(ran.report) == {"E2E-5": "not-quantized"}


def test_requests_that_never_meet_show_nothing_about_batches(url, gguf, tmp_path):  # noqa: F811
    with proxy(url, serial=True) as queue:
        unknown = endings(Ran(tmp_path, f"--tq-server={queue}", "--tq-may-crash", "suites/e2e", "-k", "joins"))
    with llama.running(gguf, f"{SMALL} -np 1", tmp_path) as single:
        known = endings(Ran(tmp_path, f"--tq-server={single}", "--tq-may-crash", "suites/e2e", "-k", "joins"))

    assert (unknown["E2E-8"], known["E2E-8"]) == (("error", "not-judged"), ("unsupported", "not-applicable"))


def test_missing_counters_blame_nobody(url, tmp_path):  # noqa: F811
    with proxy(url, change_event=lambda event: event.pop("timings", None)) as quiet:
        ran = Ran(tmp_path, f"--tq-server={quiet}", "--tq-may-crash", "suites/e2e", "-k", "accepted_and or prefix")

    assert endings(ran) == dict.fromkeys(["E2E-3", "E2E-9"], ("error", "not-judged"))


def test_llama_server_never_gets_a_fault_of_vllm(tmp_path):
    """It is stuck only under speculation, which in vLLM is `verify-graph-drops-context`."""
    stuck = f'case "$*" in *q4_0*spec-type*) exec {sys.executable} {ROOT}/tests/e2e/stuck_server.py "$@";; esac'
    (tmp_path / "llama-server").write_text(f'#!/bin/sh\n{stuck}\nexec {llama.llama_server()} "$@"\n')
    (tmp_path / "llama-server").chmod(0o755)
    (tmp_path / "run.sh").write_text(f"./llama-server -m dense-canary -t 1 {SMALL} --spec-type ngram-simple")

    ran = Ran(tmp_path, "--tq-recipe=run.sh", "suites/e2e", "-k", "first_and_last")

    (result,) = ran.report["results"]
    assert (result["symptom"], result["fault"]) == ("stuck-under-speculation", None)
    assert "cudagraph_mode" not in ran.output


def test_wrong_answer_stays_a_failure_when_the_control_dies(url, tmp_path):  # noqa: F811
    def drop_the_connection(choice, request, step):
        if request:  # the first is the probe's
            raise ConnectionError

    with proxy(url, replacing(bool, " t2000")) as faulty, proxy(url, drop_the_connection) as dying:
        wrong = Ran(tmp_path, f"--tq-server={faulty}", f"--tq-control={dying}", "suites/e2e", "-k", "first_and_last")
        found = symptoms(wrong.report)
    with proxy(url, drop_the_connection) as dying:
        right = Ran(tmp_path, f"--tq-server={url}", f"--tq-control={dying}", "suites/e2e", "-k", "scores_are")

    assert (found, outcomes(right.report)) == ({"E2E-6": "loop"}, {"error"})


def test_running_server_is_spared_and_its_speed_is_not_judged(url, tmp_path):  # noqa: F811
    ran = Ran(
        tmp_path,
        f"--tq-server={url}/v1/",
        "-k",
        "not (steady or frequencies)",
        command=[sys.executable, "-X", "importtime", "-m", "tqconf", "run"],
    )

    assert ran.status == 3, ran.output
    assert [r["requirement"] for r in ran.report["results"] if r["outcome"] != "passed"] == ["E2E-4"]
    assert "allow that with --tq-may-crash" in ran.output
    assert not {"E2E-7", "E2E-8", "E2E-10"} & {result["requirement"] for result in ran.report["results"]}
    assert "there is no control, and no floor for this GPU" in ran.output
    assert " torch\n" not in ran.output
    assert "Tokens/s by run" in (ran.folder / "report.html").read_text()


def test_wrong_softmax_scale_shows_only_against_the_control(url, tmp_path, monkeypatch):  # noqa: F811
    for name in ("POSITION_SCORE", "SHARP_SCORE", "SOFT_SCORE"):
        monkeypatch.setattr(dense, name, 0.8 * getattr(dense, name))
    with llama.running(write_canary(CANARIES["dense"], tmp_path, gguf=True) / "canary.gguf", SMALL, tmp_path) as faulty:
        ran = Ran(tmp_path, f"--tq-server={faulty}", f"--tq-control={url}", "-k", "scores or 200")

    assert (symptoms(ran.report), outcomes(ran.report, "E2E-2")) == ({"E2E-11": "scores-differ"}, {"passed"})
