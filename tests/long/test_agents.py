"""Agents' sessions on a real llama-server, which computes the canary's weights and has parsers of its own."""

import pytest

from tests import faulty_proxy, llama
from tests.support import Ran, tqconf
from tqconf.canaries import CANARIES
from tqconf.canaries.files import GGUF, cached_canary
from tqconf.traffic.schedule import SavedFailure

pytestmark = pytest.mark.servers


def misname_a_streamed_call(choice, request, step):
    for call in choice.get("delta", {}).get("tool_calls", []):
        if call["function"].get("name") == "now":
            call["function"]["name"] = "no"


def test_agents_get_their_answers_and_a_damaged_stream_fails_its_own_case(tmp_path):
    model = cached_canary(CANARIES["dense"], gguf=True) / GGUF
    with (
        llama.running(model, f"{llama.QUANTIZED} -c 2048 -np 2", tmp_path) as url,
        faulty_proxy.proxy(url, misname_a_streamed_call) as faulty,
    ):
        ran = Ran(
            tmp_path, f"--tq-server={faulty}", "--tq-may-crash", "-k", "agents_under or chat_api and not fine_points"
        )

        failed = {one["symptom"]: one.get("fault") for one in ran.report["results"] if one["outcome"] != "passed"}
        assert failed == {
            "wrong-tool-stream": None,
            "not-json": "json-object-ignored",
            "role-missing": "stream-has-no-role",
            "held-back-text-lost": "start-of-a-tag-lost",
        }
        (file,) = ran.folder.glob("traffic/*tool_streams*")
        assert len(SavedFailure.read(file).schedule.requests) == 1
        for server, status in [(faulty, 1), (url, 0)]:
            done = tqconf("repro", file, "--", f"--tq-server={server}", "--tq-may-crash")
            assert done.returncode == status, done.stdout + done.stderr


def test_server_with_another_chat_template_is_not_blamed(tmp_path):
    recipe = llama.recipe(tmp_path, f"{llama.QUANTIZED} -c 2048 -np 2 --no-jinja")

    ran = Ran(tmp_path, f"--tq-recipe={recipe}", "-k", "agents_under", "suites/e2e")

    assert {(one["outcome"], "--jinja" in one["message"]) for one in ran.report["results"]} == {("unsupported", True)}
