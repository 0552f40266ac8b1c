"""Each row of the verdict table and of the outcome table in docs/interface.md, held by a run."""

import re

import pytest

from tests.e2e.test_llama_canary import gguf, url  # noqa: F401
from tests.faulty_proxy import drop_logprobs, proxy, unchanged
from tests.plugin.test_verdict import SLOT_SIZES, planted
from tests.support import ROOT, Ran

pytestmark = pytest.mark.verdicts

ONE_CASE = f"{SLOT_SIZES}[preset=k8v4]"
PAGE = (ROOT / "docs" / "interface.md").read_text()


def rows_of(heading):
    table = PAGE[PAGE.index(heading) :].partition("\n\n")[0].splitlines()[2:]
    return [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table]


def running(*arguments, baseline=None, **variables):
    def run(folder, request):
        (folder / "baseline.toml").write_text(baseline or "schema = 1")
        return Ran(folder, *arguments, *(["--tq-baseline=baseline.toml"] if baseline else []), **variables)

    return run


def served(*arguments, change=drop_logprobs):
    def run(folder, request):
        with proxy(request.getfixturevalue("url"), change) as server:
            return Ran(folder, f"--tq-server={server}", "suites/e2e", *arguments)

    return run


EXPECTS_WRONG_SIZE = f'[cases]\n"{ONE_CASE}" = {{fails = "slot-size"}}'
RUNS = {
    "A case passed": running(planted("WrongSize"), SLOT_SIZES, baseline=EXPECTS_WRONG_SIZE),
    "A case failed": running(planted("WrongSize"), ONE_CASE),
    "A case is [worse": running(planted("Refuses"), "-k", "scoring_option and window", baseline="schema = 1"),
    "The usage or an input is bad": running("-m", "sm_120"),
    "Nothing failed, but a case ended": running(planted("LacksALibrary"), SLOT_SIZES),
    "No case passed": running(planted("WrongSize"), ONE_CASE, baseline=EXPECTS_WRONG_SIZE),
    "The run could not start": running("--tq-subject=reference", "-m", "sm120"),
    "The baseline or the floors": running(planted("AllNan"), ONE_CASE, baseline='made_for = {subject = "vllm"}'),
    "Nothing showed": served("-k", "first_and_last or is_active"),
    "Nothing failed, but a plugin": running(planted("AllNan"), ONE_CASE, "-p", "tests.plugin.failed_plugin", cwd=ROOT),
    "Something that matters": served("-k", "first_and_last or is_active or requests_side", change=unchanged),
    "The case's scenario": running(planted("AllNan"), ONE_CASE),
    "The subject gave a wrong result": running(planted("Refuses"), ONE_CASE),
    "The subject raised": running(planted("EndsItsProcess"), ONE_CASE),
    "The subject refused": running(planted("Refuses"), "-k", "scoring_option and window"),
    "The subject is known to lack": running(planted("AllNan"), "-k", "compile_and_fit and k8v4 and 128"),
    "The case ran, but": served("-k", "is_active"),
    "The suite or the machine": running(planted("LacksALibrary"), ONE_CASE),
    "The run ended first": running(planted("WrongSize"), SLOT_SIZES, "-x"),
}
VERDICTS, OUTCOMES = rows_of("| Verdict |"), rows_of("| Outcome |")


def run_for(sentence, folder, request):
    (run,) = [run for start, run in RUNS.items() if sentence.startswith(start)]
    return run(folder, request)


def test_no_run_is_without_its_row():
    assert len(RUNS) == len(VERDICTS) + len(OUTCOMES)


@pytest.mark.parametrize(("verdict", "code", "when"), VERDICTS, ids=[row[2][:30] for row in VERDICTS])
def test_verdict(verdict, code, when, tmp_path, request):
    ran = run_for(when, tmp_path, request)

    assert ran.status == int(code), ran.output
    assert (ran.report["verdict"] if (ran.folder / "report.json").exists() else "") == verdict


@pytest.mark.parametrize(("outcome", "when"), OUTCOMES, ids=[row[1][:30] for row in OUTCOMES])
def test_outcome(outcome, when, tmp_path, request):
    last = run_for(when, tmp_path, request).report["results"][-1]

    assert last["outcome"] == outcome
    assert re.findall(r"The symptom is `([\w-]+)", when) in ([], [last["symptom"]])
