"""Every command that reads a launch file asks for its unknown values, and keeps those that it is given."""

import shlex
from argparse import Namespace

import pytest

from tests.support import tqconf
from tqconf.cli import check, main
from tqconf.recipes.open_questions import Commands

SCRIPT = "N=$(nproc)\nvllm serve m --kv-cache-dtype turboquant_4bit_nc --spec-method mtp --spec-tokens $N $NO_MORE\n"


@pytest.fixture(autouse=True)
def _script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my.sh").write_text(SCRIPT)


@pytest.mark.parametrize(
    "typed", ["check my.sh -- -m sm86", "doctor my.sh", "isolate my.sh", "run --tq-recipe=my.sh -x"]
)
def test_refusal_ends_with_the_users_command_and_what_it_lacks(typed):
    done = tqconf(*typed.split(), "--tq-set", "N=3")

    assert done.returncode == 2
    assert done.stderr.strip().splitlines()[-1] == f"  tqconf {typed} --tq-set N=3 --tq-set=NO_MORE=..."


def test_doctor_hands_the_values_on_to_check(capsys):
    main(["doctor", "my.sh", "--tq-set=N=3", "--tq-set=NO_MORE="])

    assert "run: tqconf check my.sh --tq-set=N=3 --tq-set=NO_MORE=\n" in capsys.readouterr().out


def test_runs_and_next_steps_of_a_check_keep_the_values():
    arguments, _ = check._split_options(
        Namespace(file="my.sh", service=None, compare=False, pytest=["--tq-set", "N=3"])
    )
    commands = Commands.of("my.sh", None, ["--tq-set=N=3"], is_check=True, on_canary=False)

    for words in (arguments, commands.same, shlex.split(commands.real_model), shlex.split(commands.real_command)):
        assert "--tq-set=N=3" in words
