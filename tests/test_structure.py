"""Rules of CONTRIBUTING.md that import-linter cannot check."""

import ast
from collections import Counter

from tests.support import ROOT
from tqconf.servers.engines import all_engines

HARNESS = {path: ast.parse(path.read_text()) for path in (ROOT / "tqconf").rglob("*.py")}


def test_no_two_classes_have_one_name():
    names = Counter(node.name for tree in HARNESS.values() for node in tree.body if isinstance(node, ast.ClassDef))

    assert [name for name, count in names.items() if count > 1] == []


def test_nothing_outside_engines_asks_which_engine_it_has():
    engines = {"VLLM", "'vllm'", *(type(engine).__name__ for engine in all_engines())}
    engines |= {repr(engine.owned_by) for engine in all_engines() if engine.owned_by}
    sources = HARNESS | {path: ast.parse(path.read_text()) for path in (ROOT / "suites").rglob("*.py")}

    questions = {
        ast.unparse(node)
        for path, tree in sources.items()
        if "engines" not in path.parts
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare) or getattr(getattr(node, "func", None), "id", None) == "isinstance"
        if engines & {ast.unparse(part) for part in ast.walk(node) if isinstance(part, (ast.Name, ast.Constant))}
    }

    assert questions == {"option.tq_subject not in ('auto', 'vllm')", "file.parts[0] == 'vllm'"}  # an option; a folder


def test_each_long_test_file_has_a_marker():
    files = (ROOT / "tests" / "long").glob("test_*.py")

    assert [file.name for file in files if "\npytestmark = pytest.mark." not in file.read_text()] == []
