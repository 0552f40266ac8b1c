"""Write the pages of docs/ that are generated from the source."""

import ast
from collections import defaultdict

from tools.coverage_page import coverage_section
from tools.faults_page import faults_page
from tqconf.paths import ROOT, SUITES
from tqconf.report.markdown import table
from tqconf.spec.catalog import requirements

LAYERS = {"KER": "Kernels", "ENG": "Engine", "E2E": "End to end"}


def cases_by_requirement() -> dict[str, list[str]]:
    cases = defaultdict(list)
    for path in sorted(SUITES.glob("*/test_*.py")):
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            for decorator in getattr(node, "decorator_list", []):
                match decorator:
                    case ast.Call(ast.Name("requirement"), [ast.Constant(str(id))]):
                        cases[id].append(f"[`{getattr(node, 'name', '')}`](../{path.relative_to(ROOT)})")
    return cases


def requirements_page() -> str:
    parts = [
        "# Requirements",
        "Every case tests one of these requirements. A build may refuse the feature of an optional requirement before "
        "it serves, and the case then ends `unsupported`. Any other refusal fails. "
        "`make docs` generates this page from `fixtures/requirements.yaml` and the cases.",
    ]
    cases = cases_by_requirement()
    for prefix, title in LAYERS.items():
        rows = [
            [r.id + (" (optional)" if r.optional else ""), r.must, r.reason, ", ".join(cases[r.id])]
            for r in requirements().values()
            if r.id.startswith(prefix)
        ]
        parts += [f"## {title}", table(["Id", "Requirement", "Reason", "Cases"], rows)]
    return "\n\n".join([*parts, coverage_section()]) + "\n"


PAGES = {"requirements.md": requirements_page, "faults.md": faults_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (ROOT / "docs" / name).write_text(page(), encoding="utf-8")
