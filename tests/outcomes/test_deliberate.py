import fractions

import pytest

from tqconf.outcomes.deliberate import is_deliberate


def refuse():
    raise ValueError("--block-size 8 is not supported")


def assert_it():
    assert not __name__, "--block-size 8 is not supported"


def stumble():
    int("--block-size")


def stumble_in_a_library():
    fractions.Fraction("--block-size")


def passing_on(inner, kind=None):
    def outer():
        try:
            inner()
        except ValueError as error:
            if kind:
                raise kind("--block-size 8") from error
            raise

    return outer


@pytest.mark.parametrize(
    ("code", "deliberate"),
    [
        (refuse, True),
        (assert_it, True),
        (stumble, False),
        (stumble_in_a_library, False),
        (passing_on(refuse), True),
        (passing_on(stumble), False),
        (passing_on(stumble, ValueError), True),
        (passing_on(refuse, RuntimeError), True),
        (passing_on(stumble, RuntimeError), False),
    ],
)
def test_only_the_subjects_own_statement_is_deliberate(code, deliberate):
    with pytest.raises((ValueError, AssertionError, RuntimeError)) as caught:
        code()

    assert is_deliberate(caught.value) == deliberate
