"""`report.html` in a real browser. Each test leaves a screenshot in its temporary folder."""

from dataclasses import replace

import pytest

from tests.browser import chromium
from tests.report.samples import KNOWN, MARKUP, UNNAMED, against, saying, stock
from tests.support import ROOT
from tqconf.report.files import read_report, write_report
from tqconf.spec.catalog import faults

pytestmark = pytest.mark.browser

# What is left of a 1366 x 768 laptop and of a small phone, inside the browser's own bars.
SCREENS = {"laptop": (1366, 650), "phone": (360, 560)}
TEXT_ON_SCREEN = """(() => {
    const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), range = new Range(), seen = [];
    while (walker.nextNode()) {
        const node = walker.currentNode;
        range.selectNode(node);
        const box = range.getBoundingClientRect();
        const inside = box.top >= 0 && box.left >= 0 && box.bottom <= arguments[1] && box.right <= arguments[0];
        if (inside && box.width && node.parentElement.checkVisibility()) seen.push(node.data);
    }
    return seen.join(" ");
})()"""
TAGS = "[...document.querySelectorAll('*')].map(element => element.tagName)"
UNFOLD = "document.querySelectorAll('details').forEach(fold => fold.open = true)"


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture(params=SCREENS)
def screen(request):
    return SCREENS[request.param]


@pytest.fixture
def show(browser, screen, tmp_path):
    def show(report):
        write_report(report, tmp_path)
        browser.open(tmp_path / "report.html", *screen)

    yield show
    browser.screenshot(tmp_path / "screen.png")


@pytest.mark.parametrize("report", [stock(), against(stock(), stock())], ids=["alone", "with a baseline"])
def test_first_screen_names_every_fault_and_no_case(browser, screen, show, report):
    show(report)

    seen = browser.evaluate(TEXT_ON_SCREEN, *screen)

    assert [name for name in KNOWN + UNNAMED if name not in seen] == []
    assert max(map(seen.index, UNNAMED)) < min(map(seen.index, KNOWN))
    assert "suites/" not in browser.evaluate("document.body.innerText")
    if screen == SCREENS["laptop"]:
        assert [slug for slug in KNOWN if faults()[slug].users_see not in seen] == []


def test_name_leads_to_its_fault_whose_cases_unfold(browser, screen, show):
    fault = faults()["prefill-drops-cached-prefix"]
    old = replace(stock(), results=[result for result in stock().results if result.fault != fault.slug])
    show(against(stock(), old))

    browser.click(f"//nav//a[.='{fault.slug}']")
    seen = browser.evaluate(TEXT_ON_SCREEN, *screen)
    browser.click(f"//article[h3/code='{fault.slug}']//summary")

    facts = (fault.users_see, "more than one request at a time", fault.workaround, fault.link, "new failure")
    assert [fact for fact in facts if fact not in seen] == []
    text = browser.evaluate("document.body.innerText")
    assert {result.fault for result in stock().failures() if result.id in text} == {fault.slug}


@pytest.mark.parametrize(
    "report",
    [stock(), saying("w" * 500), read_report(ROOT / "tests" / "released" / "data" / "16d9681" / "vllm.json")],
    ids=["stock", "long words", "stored"],
)
def test_page_needs_no_network_and_is_no_wider_than_the_screen(browser, screen, show, tmp_path, report):
    show(report)
    browser.evaluate(UNFOLD)

    assert browser.evaluate("navigator.onLine") is False
    assert browser.requests() == [(tmp_path / "report.html").as_uri()]
    assert browser.evaluate("document.documentElement.scrollWidth") <= screen[0]


def test_markup_in_an_answer_is_shown_as_text(browser, show, tmp_path):
    show(saying("some\nwords"))
    harmless = browser.evaluate(TAGS)

    show(saying(MARKUP))
    browser.evaluate(UNFOLD)

    assert browser.evaluate(TAGS) == harmless
    assert browser.evaluate("document.title") == "TurboQuant conformance: fail"
    assert browser.requests() == [(tmp_path / "report.html").as_uri()]
    assert MARKUP in browser.evaluate("document.body.innerText")
