"""Whose fault a wrong answer is."""

import sys

import pytest

from tests.faulty_proxy import double_the_brace, proxy, replacing, unchanged
from tests.long.test_real_model import url  # noqa: F401
from tests.support import ROOT, Ran, outcomes, tqconf

pytestmark = pytest.mark.servers


def test_fault_of_the_control_too_is_not_turboquants(url, tmp_path):  # noqa: F811
    with proxy(url, double_the_brace) as faulty:
        ran = Ran(tmp_path, f"--tq-server={faulty}", f"--tq-control={faulty}", "-k", "json_schema and false")

    assert ran.status == 1
    assert "not TurboQuant's fault" in ran.output


def test_server_that_only_talks_nonsense_fails_without_a_control(url, tmp_path):  # noqa: F811
    with proxy(url, replacing(lambda step: True, " x")) as faulty:
        ran = Ran(tmp_path, f"--tq-server={faulty}", "-k", "copies_sentences")

    assert (ran.status, ran.report["results"][0]["symptom"]) == (1, "loop"), ran.output


def test_server_with_only_chat_is_timed_on_right_answers(url, tmp_path):  # noqa: F811
    with proxy(url, unchanged, chat_only=True) as chat:
        ran = Ran(tmp_path, f"--tq-server={chat}", "-k", "decode_speed or does_not_loop")

    assert [result["outcome"] for result in ran.report["results"]] == ["passed", "error"], ran.output
    assert "tokens/s" in ran.output


def wrong_at_every_decode_step(choice, request, step):
    for entry in (choice.get("logprobs") or {}).get("content", [])[1:]:
        entry["top_logprobs"] = [{"id": 1000, "logprob": 0}, {"id": 2000, "logprob": -20}]


def test_server_that_is_wrong_at_every_decode_step_fails_against_its_control(url, tmp_path):  # noqa: F811
    with proxy(url, wrong_at_every_decode_step) as faulty:
        ran = Ran(tmp_path, f"--tq-server={faulty}", f"--tq-control={url}", "suites/e2e/test_active.py")

    assert (outcomes(ran.report, "E2E-5"), outcomes(ran.report, "E2E-11")) == ({"failed"}, {"failed"}), ran.output


def test_isolate_sees_a_fault_that_needs_a_batch(tmp_path):
    faulty = f'exec {sys.executable} {ROOT}/tests/e2e/stuck_server.py --in-a-batch "$@"'
    (tmp_path / "llama-server").write_text(f"#!/bin/sh\n{faulty}\n")
    (tmp_path / "llama-server").chmod(0o755)
    (tmp_path / "run.sh").write_text(f"{tmp_path}/llama-server -m dense-canary -t 1 -c 200")

    done = tqconf("isolate", tmp_path / "run.sh", "--logs", tmp_path)

    assert done.returncode == 1, done.stdout + done.stderr
    assert "WRONG  the recipe as it is: E2E-8" in done.stdout
