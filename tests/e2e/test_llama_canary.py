"""The end-to-end layer over HTTP, on the dense canary in a real llama-server."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests import llama
from tests.faulty_proxy import cut_long_prompts, proxy, replacing
from tests.support import Ran, outcomes, tqconf
from tqconf.canaries import CANARIES
from tqconf.canaries.files import GGUF, cached_canary

SMALL = f"{llama.QUANTIZED} -c 400"


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    llama.llama_server()
    folder = tmp_path_factory.mktemp("canary")
    assert tqconf("canary", folder).returncode == 0
    return folder / "canary.gguf"


@pytest.fixture(scope="module")
def url(gguf):
    with llama.running(gguf, SMALL, gguf.parent) as url:
        yield url


def symptoms(report):
    return {result["requirement"]: result["symptom"] for result in report["results"] if result["outcome"] == "failed"}


def test_recipe_with_speculation_passes(tmp_path):
    recipe = llama.recipe(tmp_path, f"{llama.QUANTIZED} -c 512 -np 2 --cache-reuse 32 --context-shift {llama.NGRAM}")

    ran = Ran(tmp_path, f"--tq-recipe={recipe}", "-m", "not throughput", "-k", "not frequencies")

    assert ran.status == 0, ran.output
    passed = {result["requirement"] for result in ran.report["results"] if result["outcome"] == "passed"}
    assert passed == {f"E2E-{number}" for number in (1, 2, 3, 5, 6, 7, 8, 9, 10, 11, 19, 20, 21, 24)}
    assert outcomes(ran.report) == {"passed"}
    assert not ran.report["scope"]["emulated"]


def test_speculation_that_never_drafts_fails(tmp_path):
    recipe = llama.recipe(tmp_path, f"{llama.QUANTIZED} -c 150 --spec-type ngram-simple --spec-ngram-simple-size-n 64")

    assert symptoms(Ran(tmp_path, f"--tq-recipe={recipe}", "-k", "drafts").report) == {"E2E-3": "no-speculation"}


@pytest.mark.parametrize(
    ("change", "symptom"),
    [(replacing(lambda step: step == 9, " t2000"), "wrong-tokens"), (replacing(lambda step: step, " t2000"), "loop")],
)
def test_wrong_output_fails_and_is_never_timed(url, tmp_path, change, symptom):
    with proxy(url, change) as faulty:
        ran = Ran(
            tmp_path, f"--tq-server={faulty}", "--tq-may-crash", "-k", "200 or chunk or side_by or prefix or steady"
        )

    assert ran.status == 1, ran.output
    assert symptoms(ran.report) == dict.fromkeys(["E2E-2", "E2E-6", "E2E-8", "E2E-9", "E2E-12"], symptom)
    assert not any(result["speeds"] for result in ran.report["results"])


@pytest.mark.parametrize("flags", ["", "-ctk q8_0 -ctv q8_0 -fa on"])
def test_cache_that_is_not_quantized_to_4_bits_fails(gguf, tmp_path, flags):
    with llama.running(gguf, f"-c 400 {flags}", tmp_path) as url:
        ran = Ran(tmp_path, f"--tq-server={url}", "-k", "test_turboquant_is_active")

    assert symptoms(ran.report) == {"E2E-5": "not-quantized"}


def test_server_that_cuts_a_long_prompt_short_fails(gguf, tmp_path):
    with llama.running(gguf, SMALL, tmp_path) as url, proxy(url, change_request=cut_long_prompts) as faulty:
        ran = Ran(tmp_path, f"--tq-server={faulty}", "--tq-may-crash", "-k", "too_long")

    assert symptoms(ran.report) == {"E2E-10": "accepts-too-much"}


def test_key_opens_a_proxy_and_reaches_no_output(url, tmp_path):
    with proxy(url, replacing(lambda step: step == 1, " t2000"), key="planted-key-1") as locked:
        without = Ran(tmp_path, f"--tq-server={locked}")
        ran = Ran(
            tmp_path,
            f"--tq-server={locked}?token=planted-key-2",
            "-k",
            "first_and_last",
            f"--junitxml={tmp_path}/report/junit.xml",
            TQCONF_API_KEY="planted-key-1",
            VLLM_API_KEY="planted-key-3",
        )

    assert (without.status, ran.status) == (3, 1)
    assert "TQCONF_API_KEY" in without.output
    assert not any("planted-key" in text for text in [ran.output, *(f.read_text() for f in ran.folder.iterdir())])


def test_boot_failure_names_its_cause(tmp_path):
    recipe = llama.recipe(tmp_path, "-ctk turbo3 -c 400 --api-key planted-key-1 --hf-token planted-key-2")

    ran = Ran(tmp_path, f"--tq-recipe={recipe}", "-k", "first_and_last or control_copies")

    assert [(r["outcome"], r["fault"]) for r in ran.report["results"]] == [
        ("passed", None),
        ("failed", "cache-type-not-in-build"),
    ]
    assert not any("planted-key" in f.read_text() for f in ran.folder.rglob("*.*"))
    found = json.loads(tqconf("diagnose", "--json", next(ran.folder.glob("logs/*-recipe.log"))).stdout)
    assert found["cause"]["fault"] == "cache-type-not-in-build"
    assert tqconf("diagnose", next(ran.folder.glob("logs/*-control.log"))).stdout == "No error found.\n"


@pytest.mark.parametrize(
    ("whom", "how", "status", "symptom"),
    [
        ("suite", signal.SIGINT, 3, None),
        ("suite", signal.SIGTERM, 3, None),
        ("server", signal.SIGKILL, 3, None),
        ("server", signal.SIGSEGV, 1, "crash"),
        ("server", signal.SIGSTOP, 1, "hang"),
    ],
)
def test_nothing_is_left_behind_and_the_report_is_written(tmp_path, whom, how, status, symptom):
    arguments = [
        f"--tq-recipe={llama.recipe(tmp_path, SMALL)}",
        f"--tq-report={tmp_path}",
        "--tq-timeout=8",
        "-k",
        "200 or first_and_last",
    ]
    # A shell starts a job in the background with SIGINT ignored, and the suite would inherit that.
    command = ["env", "--default-signal=INT", sys.executable, "-m", "tqconf", "run", *arguments]
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as suite:
        while not any("processing task" in log.read_text() for log in tmp_path.glob("logs/*")):
            assert suite.poll() is None
            time.sleep(0.02)
        tree = suite.children(recursive=True)
        os.kill(suite.pid if whom == "suite" else next(p.pid for p in tree if p.name() == "llama-server"), how)

    first, second = json.loads((tmp_path / "report.json").read_text())["results"]
    assert (suite.returncode, first["symptom"], second["outcome"]) == (
        status,
        symptom,
        "passed" if symptom else "error" if whom == "server" else "skipped",
    )
    assert not any(process.is_running() for process in tree)


@pytest.mark.parametrize(("flags", "size"), [("-c 1024", "1024 tokens"), ("-c 1024 -np 2", "1024 tokens")])
def test_report_has_the_cells_that_the_slots_share(tmp_path, flags, size):
    recipe = llama.recipe(tmp_path, f"{llama.QUANTIZED} {flags}")

    (result,) = Ran(tmp_path, f"--tq-recipe={recipe}", "-k", "turboquant_is_active").report["results"]

    assert result["facts"]["KV cache"] == size


def test_running_server_does_not_pass_while_its_concurrent_cases_are_spared(tmp_path):
    selection = "-k", "is_active or requests_side_by_side"
    with llama.running(
        cached_canary(CANARIES["dense"], gguf=True) / GGUF, f"{llama.QUANTIZED} -c 1024", tmp_path
    ) as url:
        spared = Ran(tmp_path, f"--tq-server={url}", *selection, "--junitxml=spared.xml")
        (question,) = spared.report["open_questions"]
        whole = Ran(tmp_path, f"--tq-server={url}", *selection, "--tq-may-crash")

    assert (spared.status, whole.status) == (3, 0), spared.output + whole.output
    assert 'errors="1"' in (tmp_path / "spared.xml").read_text()
    assert question["to_settle"].endswith("--tq-may-crash")


def test_wrong_control_is_not_held_against_a_running_server(tmp_path):
    model = cached_canary(CANARIES["dense"], gguf=True) / GGUF
    with (
        llama.running(model, f"{llama.QUANTIZED} -c 256", tmp_path) as url,
        llama.running(model, "-c 256 --rope-freq-base 10", tmp_path) as control,
    ):
        ran = Ran(tmp_path, f"--tq-server={url}", f"--tq-control={control}", "-k", "control")

    assert (ran.status, outcomes(ran.report)) == (3, {"error"}), ran.output
