"""Join a fault's module and the parts that it uses into the text of one script."""

import ast
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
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
class _Definition:
    """A function, class or constant at the top of a module."""

    name: str
    text: str  # with its decorators and the comment above it
    uses: frozenset[str]
    is_constant: bool


@dataclass(frozen=True)
class _Import:
    module: str
    member: str  # empty for a plain `import`

    @property
    def name(self) -> str:
        return self.member or self.module

    @property
    def is_standard(self) -> bool:
        return self.module.partition(".")[0] in sys.stdlib_module_names


class _Source:
    def __init__(self, path: Path) -> None:
        text = path.read_text(encoding="utf-8")
        self._lines = text.splitlines()
        self._tree = ast.parse(text)
        self.docstring = ast.get_docstring(self._tree)

    def imports(self) -> Iterator[_Import]:
        for node in self._tree.body:
            if isinstance(node, ast.Import):
                yield from (_Import(alias.name, "") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (_Import(str(node.module), alias.name) for alias in node.names)

    def definitions(self) -> Iterator[_Definition]:
        for node in self._tree.body:
            if isinstance(node, ast.Assign):
                name, first_line = ast.unparse(node.targets[0]), node.lineno
            elif isinstance(node, (ast.FunctionDef, ast.ClassDef)):
                name, first_line = node.name, min(part.lineno for part in [node, *node.decorator_list])
            else:
                continue
            while self._lines[first_line - 2].startswith("#"):
                first_line -= 1
            text = "\n".join(self._lines[first_line - 1 : node.end_lineno])
            uses = frozenset(part.id for part in ast.walk(node) if isinstance(part, ast.Name))
            yield _Definition(name, text, uses, is_constant=isinstance(node, ast.Assign))


def _with_its_parts(path: Path, found: dict[Path, _Source]) -> dict[Path, _Source]:
    """Add a module to `found`, after the parts that it imports."""
    if path not in found:
        source = _Source(path)
        for imported in source.imports():
            if imported.module.startswith(_PARTS):
                _with_its_parts(_FOLDER / "parts" / f"{imported.module.removeprefix(_PARTS)}.py", found)
        found[path] = source
    return found


def _names_in_use(roots: set[str], definitions: list[_Definition]) -> set[str]:
    """Return these names, and all that their definitions use in turn."""
    names = roots.union(*(definition.uses for definition in definitions if definition.name in roots))
    return names if names == roots else _names_in_use(names, definitions)


def _import_lines(imports: set[_Import]) -> list[str]:
    members: dict[str, list[str]] = defaultdict(list)
    for imported in imports:
        if imported.member:
            members[imported.module].append(imported.member)
    plain = sorted(f"import {imported.module}" for imported in imports if not imported.member)
    return plain + [f"from {module} import {', '.join(sorted(members[module]))}" for module in sorted(members)]


def _import_section(sources: list[_Source], names: set[str]) -> str:
    imports = {imported for source in sources for imported in source.imports() if imported.name in names}
    standard = {imported for imported in imports if imported.is_standard} | {_Import("sys", "")}
    others = {imported for imported in imports - standard if not imported.module.startswith(_PARTS)}
    guarded = _GUARDED_IMPORTS.format(imports="\n".join(f"    {line}" for line in _import_lines(others)))
    return "\n".join([*_import_lines(standard), "", guarded])


def scripted_faults() -> dict[str, Path]:
    """Return the slug of each fault that has a script, with its module."""
    return {path.stem.replace("_", "-"): path for path in sorted(_FOLDER.glob("faults/[a-z]*.py"))}


def assemble(slug: str) -> str:
    """Return the script for one of `scripted_faults`."""
    found = _with_its_parts(_FOLDER / "parts" / "verdict.py", {})
    sources = list(_with_its_parts(scripted_faults()[slug], found).values())
    definitions = [definition for source in sources for definition in source.definitions()]
    (test,) = (definition.name for definition in definitions if definition.name.startswith("test_"))
    names = _names_in_use({test, "exit_code"}, definitions)
    used = [definition for definition in definitions if definition.name in names]

    link = f"\nSee {faults()[slug].link}" if slug in faults() and faults()[slug].link else ""
    docstring = f'"""{sources[-1].docstring}{link}\n\n{_USAGE.format(slug=slug)}\n"""'
    constants = "\n".join(definition.text for definition in used if definition.is_constant)
    head = "\n\n".join(filter(None, [docstring, _import_section(sources, names), constants]))
    code = [definition.text for definition in used if not definition.is_constant]
    return "\n\n\n".join([head, *code, _MAIN.format(test=test)]) + "\n"
