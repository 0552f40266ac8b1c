from dataclasses import replace

import pytest

from tests.report.test_baseline import report
from tqconf.report.baseline import Baseline
from tqconf.report.identity import differences, identity_of
from tqconf.report.model import NOT_APPLICABLE

SAFE = ["/models/qwen", "-ctk", "q4_0", "-ctv", "q8_0", "--no-async-scheduling"]


def identity(arguments, **variables):
    return identity_of("server", "sm120", arguments, variables)


@pytest.mark.parametrize(
    ("new", "found"),
    [
        (identity(["/elsewhere/qwen", *SAFE[5:], *SAFE[1:5]], CUDA_VISIBLE_DEVICES="1"), None),
        (identity(SAFE[:-1]), "recipe: the baseline has --no-async-scheduling, where this run has nothing"),
        (identity([SAFE[0], "-ctk", "q8_0", "-ctv", "q4_0", SAFE[-1]]), "recipe: the baseline has -ctk q4_0 -ctv q8_0"),
    ],
)
@pytest.mark.parametrize("first_release", [False, True])
def test_recipe_is_held_to_its_baseline_but_its_program_and_paths_are_not(new, found, first_release):
    old = replace(report(), subject={"name": "server", "command": f"docker run --rm image:1 {' '.join(SAFE)}"})
    made_for = Baseline.of(old, "old").made_for if first_release else identity(SAFE)

    assert [line[: len(found or "")] for line in differences(made_for, new)] == ([found] if found else [])


def test_another_build_of_ggml_is_the_same_subject_and_other_variables_are_not_the_same_recipe():
    assert differences(*(identity_of(f"ggml:{name}", None, [], {}) for name in ("old", "new"))) == []
    assert differences(identity(SAFE, GENESIS_P65="1"), identity(SAFE)) != []


def test_baseline_that_shows_values_which_are_now_hidden_still_holds():
    variables = {"GGML_PWD": "PLANT", "VLLM_NEW": "PLANT a=PLANT", "VLLM_URL": "x://a:PLANT@c", "VLLM_PER_TOKEN": "1"}
    stored = "GGML_PWD=PLANT VLLM_NEW=PLANT a=PLANT VLLM_PER_TOKEN=*** VLLM_URL=x://***@c"
    old, new = identity(SAFE) | {"variables": stored}, identity(SAFE, **variables)

    assert differences(old, new) == differences(new, new) == []
    assert differences(old, identity(SAFE)) != []
    assert "PLANT" not in str([new, differences(old, identity(SAFE))])


@pytest.mark.parametrize(
    ("name", "one", "other"),
    [
        ("VLLM_ATTENTION_BACKEND", "FLASHINFER", "FLASH_ATTN"),
        ("VLLM_PER_TOKEN", "0", "1"),
        ("VLLM_NEW", "this", "that"),
    ],
)
def test_recipes_that_differ_in_a_variable_differ_even_if_it_is_hidden(name, one, other):
    assert differences(identity(SAFE, **{name: one}), identity(SAFE, **{name: other})) != []


def test_new_password_is_the_same_recipe():
    assert identity(SAFE, GGML_PWD="this") == identity(SAFE, GGML_PWD="that")


def test_baseline_from_when_the_canary_was_forced_to_triton_still_holds():
    triton = ["--gdn-prefill-backend", "triton"]

    assert differences(identity(["hybrid-canary-24x4", *triton]), identity(["hybrid-canary-24x4"])) == []
    assert differences(identity([*SAFE, *triton]), identity(SAFE)) != []


def test_case_that_the_first_release_passed_without_its_stimulus_is_not_worse_now():
    new = report(good={"outcome": "unsupported", "symptom": NOT_APPLICABLE})

    assert Baseline.of(report(), "first release").compare(new).worse == []
    assert Baseline.of(report({"made_for": identity(SAFE)}), "later").compare(new).worse != []
