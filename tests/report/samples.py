"""Reports made up for the tests of each format, and a reader of their Markdown."""

from dataclasses import replace

from markdown_it import MarkdownIt

from tqconf.report.baseline import Baseline
from tqconf.report.model import Report, Result, Scope
from tqconf.spec.catalog import faults

KNOWN = [
    "verify-graph-drops-context",
    "verify-trusts-host-lengths",
    "prefill-drops-cached-prefix",
    "workspace-locked-unchunked",
    "ampere-key-clip",
    "fp16-metadata-overflow",
    "odd-head-size",
    "softcap-alibi-ignored",
    "long-prefill-out-of-memory",
]
UNNAMED = ["ENG-12 crash", "ENG-5 mixed-batch-follows-host-lengths"]
MARKUP = (
    "</pre></code></details></td></table><script>document.title = 'ran'</script><img src=planted.png onerror=alert(1)>"
    "\n```\n# planted\n\n| [planted](planted.html) \\| ![planted](planted.png) | `<h1>planted</h1>` @planted"
    "<style>body { display: none }</style><!--"
)


def failure(cause, index=0, message="error 1.852, limit 0.003461; 24 cached + 4 new tokens"):
    """A failed case of a known fault, or of a cause such as `ENG-12 crash`."""
    case = f"suites/engine/test_x.py::test_{cause.replace(' ', '_').replace('-', '_')}[model=qwen3.6-27b-row={index}]"
    if cause in faults():
        return Result(case, "ENG-4", "failed", cause, "mismatch", message, 1.852, 0.003461)
    requirement, symptom = cause.split(" ", 1)
    return Result(case, requirement, "failed", None, symptom, message)


def report_of(results, **scope):
    passed = Result("suites/kernels/test_x.py::test_good", "KER-7", "passed", measured=0.5, limit=1)
    where = replace(Scope("sm86", True, "-m sm86", 0, ["--tq-device=cpu"]), **scope)
    return Report({"name": "vllm", "version": "0.35.0"}, where, {"python": "3.11.7"}, [passed, *results])


def stock():
    """As many faults and failed cases as stock vLLM has."""
    return report_of([failure(cause, index) for cause in KNOWN + UNNAMED for index in range(9)])


def against(report, old):
    return replace(report, baseline=Baseline.of(old, "old.toml").compare(report))


def saying(text):
    """A report with this text wherever a subject's words can stand."""
    unnamed = Result(f"suites/e2e/test_x.py::test_a[{text}={text}]", "E2E-5", "failed", None, text, text)
    unnamed.facts = {text: text, "model": "m", "preset": "p", "head size": "64"}
    error = Result("suites/e2e/test_x.py::test_b", "E2E-5", "error", message=text)
    refused = Result("suites/e2e/test_x.py::test_c", "E2E-5", "unsupported", message=text)
    report = report_of([unnamed, failure(KNOWN[0], message=text), error, refused], recipe=text, rerun_options=[text])
    return replace(report, subject={"name": "server", "version": text, text: text}, problems=[text])


def parsed(markdown):
    """The HTML that a Markdown text stands for, with raw HTML let through."""
    return MarkdownIt("commonmark").enable("table").render(markdown)
