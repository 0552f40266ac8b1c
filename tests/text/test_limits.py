"""Files that are too large, too deep or built to be slow. A child with 2 GiB reads them, and must end in time."""

import json
import resource
import subprocess
import sys

import pytest

from tests.support import ROOT, tqconf

MIB = 2**20
READER = """
import json, sys
from pathlib import Path
from tqconf.text.bad_input import BadInput
from tqconf.diagnosis import diagnose
from tqconf.report.expectations import load_baseline
from tqconf.report.files import read_report
from tests.support import load_recipe
from tqconf.spec.floors import read_floors

readers = {
    "recipe": lambda path: load_recipe(str(path), on_canary=True) and "was read",
    "baseline": lambda path: load_baseline(path) and "was read",
    "floors": lambda path: read_floors(path) and "was read",
    "report": lambda path: read_report(path) and "was read",
    "log": lambda path: (found := diagnose(path.open("rb")).failure) and found.lines[-1],
}
for path in Path(sys.argv[1]).iterdir():
    try:
        answer = readers[path.suffix[1:]](path) or "no error"
    except BadInput as error:
        answer = str(error)
    print(json.dumps([path.name, answer]), flush=True)
"""
TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 1, in f\n'
DEEP = "[" * 20_000 + "]" * 20_000
ALIASES = "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))
DOUBLINGS = "".join(f"A{i + 1}=$A{i}$A{i}\n" for i in range(40))


def numbered(form, count):
    return "".join(form.replace("#", str(number)) for number in range(count))


FILES = {
    "deep-yaml.recipe": (f"model: {DEEP}", "limit of 32 levels"),
    "deep-block.recipe": ("model:\n" + "- " * 20_000, "limit of 32 levels"),
    "deep-flag.recipe": (f"vllm serve x -sc '{DEEP}'", "limit of 32 levels"),
    "alias-bomb.recipe": (f"a0: &a0 []\n{ALIASES}schema: *a12", "limit of 20,000 values"),
    "long-aliases.recipe": (f"model: &a {'x' * 50_000}\nflags: [{'*a, ' * 1000}]", "aliases expanded"),
    "alias-cycle.recipe": ("model: &a [*a]", "not valid YAML"),
    "no-character.recipe": ('model: "\\UFFFFFFFF"', "not valid YAML"),
    "variable-bomb.recipe": (f"A0=x\n{DOUBLINGS}vllm serve $A40", "limit of 128 KiB"),
    "wide-variable-bomb.recipe": (f"A={'x' * 60_000}; vllm serve {'$A' * 30_000}", "limit of 128 KiB"),
    "open-variables.recipe": ("vllm serve " + "${a-" * 30_000, "no closing }"),
    "null.recipe": ("vllm serve ~\0x and so on", "null character"),
    "only-newlines.recipe": ("\n" * MIB, "is empty"),
    "newlines.recipe": ("\n" * (MIB - 99) + "vllm serve x", "was read"),
    "newlines-in-yaml.recipe": ("\n" * 100_000 + "model: x", "was read"),
    "blank-lines.recipe": ("vllm serve x" + " \n" * 100_000, "was read"),
    "empty-comments.recipe": ("#\n" * 100_001 + "vllm serve x", "was read"),
    "long-word.recipe": ("vllm serve " + "x" * (MIB - 99), "limit of 128 KiB"),
    "stars.recipe": ("vllm serve x --y " + "a*" * 60_000 + "=", "was read"),
    "open-brace.recipe": ("vllm serve x --y a{" + ",a" * 60_000, "was read"),
    "array-copies.recipe": ('A=("${A[@]}" x)\n' * 5000, "limit of 500,000 words and variables"),
    "long-key.recipe": ("model: x\n? " + "k" * 50_000, "unknown key"),
    "long-number.recipe": ("vllm serve x --max-model-len " + "9" * 400, "was read"),
    "many-flags.recipe": ("vllm serve x" + numbered(" --f#", 14_000), "was read"),
    "too-many-flags.recipe": ("vllm serve x" + " -f" * 30_000, "limit of 20,000 words"),
    "deep-array.baseline": (f"left_out = {DEEP}", "limit of 32 levels"),
    "deep-key.baseline": ("a." * 20_000 + "a = 1", "limit of 3 parts"),
    "deep-table.floors": (f"[{'a.' * 20_000}a]", "limit of 3 parts"),
    "deep-tables.floors": ("a.a.a = {" * 32 + "}" * 32, "unknown key"),
    "dotted-keys.floors": ("[a.a.a]\n" + numbered("a.a.c# = 1\n", 2000), "limit of 200 dotted keys"),
    "dotted-tables.floors": (numbered("[a.b#]\n[c.d#]\n", 5000), "limit of 2,000 dotted table names"),
    "newlines.floors": ("\n" * (MIB - 99) + "schema = 1", "limit of 20,000 lines"),
    "many-entries.baseline": (f"cases = {{{numbered('c#.refused = true,', 20_000)}}}", "limit of 20,000 entries"),
    "brackets-in-text.baseline": (f'# {DEEP}\ncard = "\\"{DEEP}"\nleft_out = [\'{DEEP}\']', "was read"),
    "every-case.baseline": ("[cases]\n" + numbered('"a.py::b[#]" = {fails = "x", measured = 0.1}\n', 1500), "was read"),
    "deep.report": (f'{{"schema": 1, "later": {DEEP}}}', "limit of 32 levels"),
    "many-results.report": ('{"schema": 1, "results": [' + "{}," * 5_000_000 + "{}]}", "limit of 500,000 values"),
    "long-schema.report": (f'{{"schema": "{"key=" * MIB}"}}', "has schema"),
    "workers.log": ("(" + "pid=1" * 200_000, "no error"),
    "prefixes.log": ("(Worker pid=1) " * 70_000 + "ValueError: x", "ValueError: x"),
    "docker.log": ('{"log":"' * 130_000, "no error"),
    "levels.log": ("ERROR Error:" * 90_000, "no error"),
    "newlines.log": ("\n" * MIB + "ValueError: x", "ValueError: x"),
    "tracebacks.log": (f"{TRACEBACK}KeyboardInterrupt\n" * 150_000 + f"{TRACEBACK}ValueError: x", "ValueError: x"),
}


def cap_memory():
    resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    for name, (text, _) in FILES.items():
        (folder / name).write_text(text)
    done = subprocess.run(
        [sys.executable, "-c", READER, folder],
        capture_output=True,
        text=True,
        cwd=ROOT,
        env={"OPENBLAS_NUM_THREADS": "1"},  # each thread reserves address space
        timeout=90,
        preexec_fn=cap_memory,
    )
    assert done.returncode == 0, done.stderr
    return dict(map(json.loads, done.stdout.splitlines()))


@pytest.mark.parametrize("name", FILES)
def test_is_read_or_refused_in_one_short_line(answers, name):
    assert FILES[name][1] in answers[name]
    assert "\n" not in answers[name]
    assert len(answers[name]) < 700


def test_refusal_has_exit_code_2(tmp_path):
    (tmp_path / "deep.yaml").write_text(FILES["deep-yaml.recipe"][0])

    done = tqconf("doctor", tmp_path / "deep.yaml", timeout=60)

    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
