"""Each requirement, passed by one subject and failed by another; and planted faults in the cases of one deployment."""

import pytest

from tests.requirements.subjects import MUTANTS, PAIRS, STOCK, build, mutant, outcomes_of
from tools.planting import Edit

pytestmark = pytest.mark.requirements

EACH = pytest.mark.parametrize(
    "requirement", [pytest.param(id, marks=[pytest.mark.gpu] if pair.needs_gpu else []) for id, pair in PAIRS.items()]
)


@EACH
def test_passing_subject_passes(requirement, tmp_path):
    found, report = outcomes_of(PAIRS[requirement].passes, requirement, tmp_path)

    assert found == {"passed"}, report["results"]


@EACH
def test_failing_subject_fails(requirement, tmp_path):
    found, report = outcomes_of(PAIRS[requirement].fails, requirement, tmp_path)

    assert "failed" in found, report["results"]


def failures_of_a_deployment(subject, ranks, folder):
    flags = f"--kv-cache-dtype turboquant_4bit_nc -tp {ranks} --max-model-len 262144 --max-num-seqs 1"
    (folder / "serve.sh").write_text(f"vllm serve Qwen/Qwen3.6-27B {flags}\n")
    results = subject(folder, f"--tq-deployment={folder}/serve.sh", "suites/engine/test_deployment.py")["results"]
    assert {result["outcome"] for result in results} <= {"passed", "failed", "unsupported"}, results
    return {result["requirement"] for result in results if result["outcome"] == "failed"}


@pytest.mark.parametrize("ranks", [2, 8])
def test_deployment_on_several_gpus_passes_on_the_stock_build(ranks, tmp_path):
    assert failures_of_a_deployment(STOCK, ranks, tmp_path) == set()


@pytest.mark.parametrize(
    ("name", "ranks", "failures"),
    [
        ("vllm-ranks/kv-heads-divided-twice", 1, set()),
        ("vllm-ranks/kv-heads-divided-twice", 2, {"ENG-7"}),
        ("vllm-ranks/large-reservation-divided-among-the-ranks", 2, {"ENG-7"}),
        ("vllm-ranks/copies-of-a-kv-head-not-counted", 2, set()),
        ("vllm-ranks/copies-of-a-kv-head-not-counted", 8, {"ENG-7"}),
        ("vllm-layers/dequantized-context-shared", 1, {"ENG-19"}),
        ("vllm-layers/captured-decode-reads-the-first-layers-cache", 1, {"ENG-19"}),
        ("vllm-precision/log-sums-in-bfloat16", 1, {"ENG-25"}),
        ("vllm-precision/short-chunk-scratch-in-the-models-dtype", 1, {"ENG-25"}),
    ],
)
def test_deployment_fails_for_the_planted_faults_that_it_reaches(name, ranks, failures, tmp_path):
    assert failures_of_a_deployment(mutant(name), ranks, tmp_path) == failures


NEVER_LOCKS = Edit("v1/worker/gpu/model_runner.py", "            lock_workspace()\n", "            pass\n")
NEEDS_CONTENTS = Edit(  # it looks for what the store kernel wrote
    "v1/attention/backends/turboquant_attn.py",
    "        qdtype = query.dtype\n",
    "        qdtype = query.dtype\n        assert query.nonzero().numel() and (kv_cache != 255).any()\n",
)


@pytest.mark.parametrize(
    ("edits", "ending"),
    [
        ([NEVER_LOCKS], ("passed", None)),
        ([NEVER_LOCKS, *MUTANTS["vllm-ranks/kv-heads-divided-twice"].edits], ("failed", "workspace-moved")),
        ([NEEDS_CONTENTS], ("error", "not-judged")),
    ],
    ids=["no lock", "no lock and too small", "needs contents"],
)
def test_rehearsal_sees_a_workspace_move_and_blames_no_build_for_its_own_limits(edits, ending, tmp_path):
    (result,) = build("vllm", *edits)(tmp_path, "-k", "workspace_for_the_longest and 2]")["results"]

    assert (result["outcome"], result["symptom"]) == ending, result["message"]
