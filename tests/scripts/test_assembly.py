"""What can be told of the scripts without vLLM. tests/long/test_scripts.py runs them."""

import ast
import builtins
import subprocess
import symtable
import sys
from collections import Counter

import pytest

from tqconf.scripts.assembly import assemble, scripted_faults
from tqconf.scripts.parts.refusal import unless_refused
from tqconf.scripts.parts.verdict import Observation, control, exit_code, judge
from tqconf.spec.catalog import faults, load_fixture
from tqconf.text.redaction import redact

SCRIPTS = {slug: assemble(slug) for slug in scripted_faults()}
each_script = pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
RIGHT = Observation("A sum", "4", "4", right=True)
WRONG = Observation("A sum", "4", "5", right=False)


def test_every_known_fault_of_the_tested_release_has_a_script():
    failures = load_fixture("findings")["failures"]

    present = {name for name, entry in failures.items() if "0.35.0" in entry["found_in"]} & faults().keys()

    assert "long-prefill-out-of-memory" in present
    assert present - SCRIPTS.keys() == set()


@each_script
def test_script_is_short_and_fits_a_bug_report(script):
    assert len(script.splitlines()) <= 250
    assert max(map(len, script.splitlines())) <= 120
    assert redact(script) == script  # a bug report is printed through that


@each_script
def test_script_imports_only_vllm_and_torch(script):
    nodes = list(ast.walk(ast.parse(script)))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]

    assert {module.partition(".")[0] for module in modules} - sys.stdlib_module_names == {"torch", "vllm"}


def globals_read(table):
    own = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    return own.union(*map(globals_read, table.get_children()))


@each_script
def test_script_defines_once_each_name_that_it_reads(script):
    table = symtable.symtable(script, "script", "exec")
    defined = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_assigned() or symbol.is_imported()}
    body = ast.parse(script).body
    names = Counter(ast.unparse(node.targets[0]) for node in body if isinstance(node, ast.Assign))
    names += Counter(node.name for node in body if isinstance(node, (ast.FunctionDef, ast.ClassDef)))

    assert globals_read(table) - vars(builtins).keys() == defined
    assert max(names.values()) == 1


def test_script_that_cannot_import_vllm_does_not_report_the_fault(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPTS["odd-head-size"])

    done = subprocess.run([sys.executable, "-I", "-S", tmp_path / "script.py"], capture_output=True, text=True)

    assert (done.returncode, done.stdout.startswith("COULD NOT JUDGE: ModuleNotFoundError")) == (2, True)


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("test", "status", "said"),
    [
        (lambda: judge(RIGHT), 0, "PASS"),
        (lambda: judge(RIGHT, WRONG), 1, "A sum: WRONG\n  expected: 4\n  got:      5\nFAIL"),
        (lambda: control(WRONG), 2, "the control is wrong"),
        (lambda: fail(AssertionError("one of vLLM's own")), 2, "COULD NOT JUDGE"),
        (lambda: sys.exit(1), 2, "COULD NOT JUDGE"),
        (lambda: unless_refused(lambda: fail(ValueError("TurboQuant has no ALiBi"))), 0, "Refused before serving"),
        (lambda: unless_refused(lambda: fail(ValueError("no such model"))), 2, "COULD NOT JUDGE"),
        (lambda: unless_refused(lambda: fail(AttributeError("TurboQuantImpl has no x"))), 2, "COULD NOT JUDGE"),
    ],
)
def test_only_the_fault_exits_with_1(capsys, test, status, said):
    assert exit_code(test) == status
    assert said in capsys.readouterr().out
