"""The end-to-end layer over HTTP, on SmolLM2-360M-Instruct in a real llama-server."""

import pytest

from tests import llama
from tests.faulty_proxy import double_the_brace, drop_arguments, drop_third_delta, proxy, replacing, unchanged
from tests.support import Ran, outcomes

pytestmark = pytest.mark.servers


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with llama.running(llama.trained_model(), f"{llama.QUANTIZED} -c 400", tmp_path_factory.mktemp("server")) as url:
        yield url


def test_healthy_server_is_not_blamed_and_without_a_control_not_acquitted(url, tmp_path):
    ran = Ran(tmp_path, f"--tq-server={url}", "-m", "not throughput", "-k", "not (0.05 or 0.95)")

    assert (ran.status, ran.report["scope"]["quantization"]) == (3, "not shown"), ran.output
    assert all(outcomes(ran.report, f"E2E-{number}") == {"passed"} for number in (14, 15, 16, 17))
    assert [r["id"][-7:-1] for r in ran.report["results"] if r["outcome"] != "passed"] == ["korean"]
    assert "only a control can tell a weak model from a broken build" in ran.output
    assert "only --tq-control can show" in ran.output


def spaces_without_end(choice, request, step):
    if "message" in choice:
        choice.update(message={"content": "{" + " " * 99}, finish_reason="length")


def test_garbled_needle_is_never_acquitted_by_the_servers_own_prefill(url, tmp_path):
    with proxy(url, replacing(lambda step: True, " of")) as faulty:
        ran = Ran(tmp_path, f"--tq-server={faulty}", "suites/e2e", "-k", "needle and 0.5")

    assert [(r["outcome"], r["symptom"]) for r in ran.report["results"]] == [("error", "not-judged")], ran.output


@pytest.mark.parametrize(
    ("change", "cases", "symptom"),
    [
        (replacing(lambda step: step == 4, " green"), "copies_sentences", "wrong-text"),
        (replacing(lambda step: step, " the"), "does_not_loop", "loop"),
        (drop_arguments, "tool_call and true", "tool-call-damaged"),
        (drop_third_delta, "streamed_answer", "stream-differs"),
        (double_the_brace, "json_schema and false", "invalid-json"),
        (spaces_without_end, "json_schema and false", "endless-answer"),
        (replacing(lambda step: True, " the"), "needle and 0.5", "loop"),
    ],
)
def test_planted_fault_is_caught(url, tmp_path, change, cases, symptom):
    with proxy(url, change) as faulty:
        ran = Ran(tmp_path, f"--tq-server={faulty}", "-k", cases)

    assert [(r["outcome"], r["symptom"]) for r in ran.report["results"]] == [("failed", symptom)], ran.output


@pytest.mark.parametrize(("chat_only", "outcome"), [(True, "unsupported"), (False, "failed")])
def test_only_a_chat_only_server_may_ignore_a_schema(url, tmp_path, chat_only, outcome):
    with proxy(url, change_request=lambda fields: fields.pop("response_format", None), chat_only=chat_only) as server:
        ran = Ran(tmp_path, f"--tq-server={server}", "-k", "json_schema and false")

    assert outcomes(ran.report) == {outcome}, ran.output


def say_the(choice, request, step):
    if choice.get("delta", {}).get("content"):
        choice["delta"]["content"] = " the cat"


@pytest.mark.parametrize(("change", "symptom"), [(unchanged, None), (say_the, "loop")])
def test_server_with_only_chat_gets_the_cases_that_chat_can_carry(url, tmp_path, change, symptom):
    with proxy(url, change, chat_only=True) as chat:
        ran = Ran(tmp_path, f"--tq-server={chat}", "-k", "sentences or needle")

    (result,) = ran.report["results"]
    assert (ran.status, result["symptom"]) == (int(bool(symptom)), symptom), ran.output
    assert "the server has only chat" in ran.output
