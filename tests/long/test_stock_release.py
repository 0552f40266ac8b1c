"""Most cases against real vLLM 0.35.0, with no GPU, and what the report says of them."""

import os
import re

import pytest

from tests.subjects.test_vllm import ENGINE_FAULTS, KERNEL_FAULTS, THREE, python  # noqa: F401
from tests.support import ROOT, Ran, faults, outcomes, tqconf
from tools.planting import Edit, EditedBuild
from tqconf.scripts.assembly import assemble
from tqconf.spec.catalog import faults as known_faults

pytestmark = pytest.mark.workflows


def test_stock_release_fails_and_names_its_faults(python, tmp_path):  # noqa: F811
    """test_releases.py runs the cases that are passed over here."""
    cases = (
        "not (test_decode or test_format or architecture or replay_follows or one_request or twice or inner_product)"
    )
    cases += " and not (planned_and_allocated and not qwen3.6) and not (block_pool or planning_edges or test_axes)"
    cases += " and not (whole_model or every_choice or most_requests or cache_flag or test_values.py and unusual)"
    cases += " and not test_traffic"
    ran = Ran(tmp_path, "-m", "sm120", "--tq-device=cpu", "-k", cases, command=[python, "-m", "tqconf", "run"])

    assert ran.status == 1, ran.output
    assert faults(ran.report) == THREE | KERNEL_FAULTS | ENGINE_FAULTS
    assert all(result["fault"] for result in ran.report["results"] if result["outcome"] == "failed")
    assert outcomes(ran.report) == {"passed", "failed", "unsupported"}
    assert outcomes(ran.report, "ENG-11") == {"failed"}
    assert "FAIL: vllm 0.35.0 for sm120, emulated on the CPU" in ran.output
    for slug in THREE:
        fault = known_faults()[slug]
        (told,) = [paragraph for paragraph in ran.output.split("\n\n") if paragraph.startswith(f"{slug}  (")]
        assert all(fact in told for fact in (fault.users_see, fault.workaround, fault.link))
        assert re.search(r"error \S+, limit \S+;", told)
    last_screen = "\n".join(ran.output.splitlines()[-22:])
    assert [slug for slug in faults(ran.report) if slug not in last_screen] == []
    assert "| qwen3.6-27b | works | works | works | works |" in ran.markdown
    assert "| gemma-4 | refused | refused | refused | refused |" in ran.markdown
    assert all(
        case.startswith("suites/e2e") or why == "needs a GPU" for case, why in ran.report["scope"]["left_out"].items()
    )


def test_reference_backend_passes_where_stock_fails(python, tmp_path):  # noqa: F811
    cases = "(replayed_verify and ngram) or change_nothing or beyond_float16 or soft_cap"
    ran = Ran(tmp_path, "--tq-device=cpu", "-k", cases, command=[python, "-m", "tqconf", "run"], TQCONF_BACKEND="1")

    assert ran.status == 0, ran.output
    assert {result["requirement"] for result in ran.report["results"]} >= {"ENG-4", "ENG-5", "KER-12", "KER-14"}
    assert ran.report["environment"]["TQCONF_BACKEND"] == "1"
    assert ran.report["subject"]["edited files"] == "none"


def test_repro_prints_a_bug_report_and_emulates_an_absent_card(python, tmp_path):  # noqa: F811
    (tmp_path / "run.sh").write_text("HF_TOKEN=PLANTED-key vllm serve a/b --kv-cache-dtype turboquant_k8v4\n")
    with_uv = f"{os.environ['PATH']}:{ROOT}/.venv/bin"  # collect_env lists the packages with it
    variables = os.environ | {"NCCL_NOTE": "first line\nPLANTED line", "PATH": with_uv}

    done = tqconf("repro", "ampere-key-clip", "--launch-file", tmp_path / "run.sh", python=python, env=variables)

    assert done.returncode == 1, done.stderr
    assert "\n# [Bug]: TurboQuant: Below sm_89" in done.stdout
    assert all(text in done.stdout for text in ("Describe the bug", "version: 0.35.0", "-m sm86", "was emulated"))
    assert all(text in done.stdout for text in ("PyTorch version", "NCCL_NOTE=***", "vllm serve a/b --kv-cache"))
    assert "PLANTED" not in done.stdout + done.stderr
    assert assemble("ampere-key-clip") in done.stdout
    diff = tqconf("patch", "ampere-key-clip", python=python).stdout
    assert diff[diff.index("--- a/") :] in done.stdout


@pytest.mark.parametrize(
    ("raised", "outcome"),
    [
        ("ValueError('unset --prefix-match-unit')", "unsupported"),
        ("ValueError(f'Invalid prefix_match_unit={vllm_config.cache_config.prefix_match_unit}')", "unsupported"),
        ("ValueError('the pages do not fit prefix_match_unit')", "failed"),
        ("ValueError(int('--prefix-match-unit'))", "failed"),  # an accident, whose message happens to name the flag
        ("AssertionError('unset --prefix-match-unit')", "failed"),
    ],
)
def test_late_check_that_names_the_flag_is_a_refusal(python, raised, outcome):  # noqa: F811
    """As in 0.33.0, whose planner takes a unit of 16 only with an unquantized cache, since that has smaller blocks."""
    before = "        layer_configs = self.model_executor.get_kv_cache_layer_configs()\n        mamba_block_size ="
    check = f"        if 'turboquant' in vllm_config.cache_config.cache_dtype:\n            raise {raised}\n"
    build = EditedBuild("vllm", [Edit("v1/engine/core.py", before, check + before)], python)

    (result,) = build.run("--tq-device=cpu", "-k", "cache_flag and prefix_match_unit")["results"]

    assert result["outcome"] == outcome, result["message"]


@pytest.mark.parametrize(
    ("file", "before"),
    [
        ("engine/arg_utils.py", "        cache_config = CacheConfig(\n"),
        ("config/cache.py", "        if self.block_size is None:\n"),  # in a validator, so pydantic wraps it
    ],
)
@pytest.mark.parametrize(("statement", "outcome"), [("raise ValueError('no')", "unsupported"), ("int('no')", "failed")])
def test_accident_while_configuring_is_no_refusal(python, file, before, statement, outcome):  # noqa: F811
    """As in 0.28.0, which sorts the documented value `sliding_window` of a flag as if it were a number."""
    check = f"        if self.prefix_match_unit and 'turboquant_' in str(vars(self)):\n            {statement}\n"
    build = EditedBuild("vllm", [Edit(file, before, check + before)], python)

    (result,) = build.run("--tq-device=cpu", "-k", "cache_flag and prefix_match_unit")["results"]

    assert result["outcome"] == outcome, result["message"]
