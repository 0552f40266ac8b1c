"""Join a fault's module and the parts that it imports into the text of one script."""

import ast
import re
import sys
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from tqconf.spec.catalog import faults

_FOLDER = Path(__file__).parent
_PARTS = "tqconf.scripts.parts."

_USAGE = """\
Run this file with python or with pytest. It needs vLLM and one GPU, and downloads nothing. With python, it exits with
1 while the fault is there, 0 once it is fixed, and 2 if it could not judge. The test is at the end of the file.
Written by turboquant-conformance: tqconf repro {slug} --script FILE"""

_GUARDED_IMPORTS = """\
try:
{imports}
except Exception as error:  # Python would exit with 1, which stands for the fault
    if __name__ != "__main__":
        raise
    traceback.print_exc()
    print(f"COULD NOT JUDGE: {{error!r}}")
    sys.exit(2)"""

_MAIN = """\
if __name__ == "__main__":
    sys.exit(exit_code({test}))"""


@dataclass(frozen=True)
class _Module:
    docstring: str
    imports: list[tuple[str, str]]  # each module with a name from it, or with "" for a plain `import`
    code: str  # all that follows the imports


def _read(path: Path) -> _Module:
    text = path.read_text(encoding="utf-8")
    tree = ast.parse(text)
    nodes = [node for node in tree.body if isinstance(node, (ast.Import, ast.ImportFrom))]
    imports = [
        (str(node.module), alias.name) if isinstance(node, ast.ImportFrom) else (alias.name, "")
        for node in nodes
        for alias in node.names
    ]
    code = "\n".join(text.splitlines()[nodes[-1].end_lineno :]).strip()
    return _Module(ast.get_docstring(tree) or "", imports, code)


def _with_its_parts(path: Path) -> dict[Path, _Module]:
    """Return a module after the parts that it imports, and those after their own."""
    module = _read(path)
    found: dict[Path, _Module] = {}
    for name, _ in module.imports:
        if name.startswith(_PARTS):
            found |= _with_its_parts(_FOLDER / "parts" / f"{name.removeprefix(_PARTS)}.py")
    return found | {path: module}


def _import_lines(imports: set[tuple[str, str]]) -> list[str]:
    plain = sorted(f"import {module}" for module, name in imports if not name)
    groups = groupby(sorted(pair for pair in imports if pair[1]), key=lambda pair: pair[0])
    return plain + [f"from {module} import {', '.join(name for _, name in pairs)}" for module, pairs in groups]


def _import_section(modules: list[_Module]) -> str:
    imports = {pair for module in modules for pair in module.imports if not pair[0].startswith(_PARTS)}
    standard = {pair for pair in imports if pair[0].partition(".")[0] in sys.stdlib_module_names}
    others = "\n".join(f"    {line}" for line in _import_lines(imports - standard))
    return "\n".join([*_import_lines(standard | {("sys", "")}), "", _GUARDED_IMPORTS.format(imports=others)])


def scripted_faults() -> dict[str, Path]:
    """Return the slug of each fault that has a script, with its module."""
    return {path.stem.replace("_", "-"): path for path in sorted(_FOLDER.glob("faults/[a-z]*.py"))}


def assemble(slug: str) -> str:
    """Return the script for one of `scripted_faults`."""
    modules = list(_with_its_parts(scripted_faults()[slug]).values())
    fault = modules[-1]
    (test,) = re.findall(r"(?m)^def (test_\w+)", fault.code)
    link = f"\nSee {faults()[slug].link}" if slug in faults() and faults()[slug].link else ""
    head = f'"""{fault.docstring}{link}\n\n{_USAGE.format(slug=slug)}\n"""\n\n{_import_section(modules)}'
    return "\n\n\n".join([head, *(module.code for module in modules), _MAIN.format(test=test)]) + "\n"
