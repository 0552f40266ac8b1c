"""`tqconf baseline REPORT`"""

from argparse import Namespace

from tqconf.report.causes import counted
from tqconf.report.expectations import write_expectations
from tqconf.report.files import read_report


def main(options: Namespace) -> int:
    report = read_report(options.report)
    expected = write_expectations(report, options.output)
    counts = report.counts()
    failures, refusals = counted(len(expected.failed), "failure"), counted(len(expected.refused), "refusal")
    print(f"{options.output} expects {failures} and {refusals}. Use it with --tq-baseline={options.output}")
    if unjudged := counts["error"] + counts["skipped"]:
        print(f"The run did not judge {counted(unjudged, 'case')}. Entries for those were left as they were.")
    return 0
