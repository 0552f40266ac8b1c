import pytest

from tqconf.report.identity import differences, identity_of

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
def test_recipe_is_held_to_its_baseline_but_its_program_and_paths_are_not(new, found):
    assert [line[: len(found or "")] for line in differences(identity(SAFE), new)] == ([found] if found else [])


def test_another_build_of_ggml_is_the_same_subject_and_other_variables_are_not_the_same_recipe():
    assert differences(*(identity_of(f"ggml:{name}", None, [], {}) for name in ("old", "new"))) == []
    assert differences(identity(SAFE, GENESIS_P65="1"), identity(SAFE)) != []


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
