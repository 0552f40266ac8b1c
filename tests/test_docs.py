import re

import pytest
from markdown_it import MarkdownIt

from tests.support import ROOT
from tools.write_docs import PAGES, cases_by_requirement
from tqconf.spec.catalog import requirements

MANUAL = [
    *(ROOT / name for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md")),
    *sorted((ROOT / "docs").glob("*.md")),
]
each_page = pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)


def words_in(page):
    """Count as `wc -w` does."""
    return len(page.read_text().split())


def anchors_of(page):
    """Return the anchors that GitHub gives a page's headings. A comment in a code block is no heading."""
    tokens = MarkdownIt().parse(page.read_text())
    headings = [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


def test_manual_stays_short():
    assert words_in(ROOT / "README.md") <= 800
    assert sum(words_in(page) for page in MANUAL if page.name not in PAGES) <= 18_000


@pytest.mark.parametrize("name", PAGES)
def test_generated_page_is_current(name):
    assert (ROOT / "docs" / name).read_text() == PAGES[name](), "run `make docs`"


def test_every_requirement_has_a_case():
    assert cases_by_requirement().keys() == requirements().keys()


@each_page
def test_links_and_their_anchors_resolve(page):
    links = re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())

    assert [link for link in links if not resolves(link, page)] == []


@each_page
def test_named_cases_exist(page):
    cases = str(cases_by_requirement())

    assert [name for name in re.findall(r"`test_\w+`", page.read_text()) if name not in cases] == []


def test_shown_example_is_the_tested_one():
    source = (ROOT / "examples" / "torch_kernels.py").read_text()

    assert source[source.index("class ") :] in (ROOT / "docs" / "own-kernels.md").read_text()
