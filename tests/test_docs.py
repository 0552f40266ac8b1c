import re

import pytest

from tests.support import ROOT
from tools.write_docs import PAGES, cases_by_requirement
from tqconf.spec.catalog import requirements

MANUAL = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("name", PAGES)
def test_generated_page_is_current(name):
    assert (ROOT / "docs" / name).read_text() == PAGES[name](), "run `make docs`"


def test_every_requirement_has_a_case():
    assert cases_by_requirement().keys() == requirements().keys()


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_links_and_case_names_exist(page):
    text, cases = page.read_text(), str(cases_by_requirement())

    assert [link for link in re.findall(r"\]\((?!http)([^)#]+)", text) if not (page.parent / link).exists()] == []
    assert [name for name in re.findall(r"`test_\w+`", text) if name not in cases] == []


def test_shown_example_is_the_tested_one():
    source = (ROOT / "examples" / "torch_kernels.py").read_text()

    assert source[source.index("class ") :] in (ROOT / "docs" / "own-kernels.md").read_text()
