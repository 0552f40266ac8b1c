"""`tqconf baseline REPORT`"""

from argparse import Namespace

from tqconf.report.expectations import write_expectations
from tqconf.report.files import read_report


def main(options: Namespace) -> int:
    report = read_report(options.report)
    expected = write_expectations(report, options.output)
    counts = report.counts()
    print(f"{options.output} expects {len(expected.failed)} failures and {len(expected.refused)} refusals.")
    if unjudged := counts["error"] + counts["skipped"]:
        print(f"{unjudged} cases of the report have no verdict, so their entries are unchanged.")
    return 0
