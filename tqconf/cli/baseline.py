"""`tqconf baseline REPORT`"""

from argparse import Namespace

from tqconf.report.causes import counted
from tqconf.report.expectations import load_baseline, write_expectations
from tqconf.report.files import read_report
from tqconf.report.summary import short

MOST_LISTED = 10


def main(options: Namespace) -> int:
    report = read_report(options.report)
    earlier = load_baseline(options.output) if options.output.exists() else None
    expected = write_expectations(report, options.output)
    counts = report.counts()
    failures, refusals = counted(len(expected.failed), "failure"), counted(len(expected.refused), "refusal")
    print(f"{options.output} expects {failures} and {refusals}. Use it with --tq-baseline={options.output}")
    if earlier:
        found = earlier.compare(report)
        entries = {*expected.failed, *expected.refused, *expected.speeds}
        accepted = [change for change in found.worse if change.id in entries]
        print(f"It drops {counted(len(found.fixed), 'fixed case')}, and now accepts {len(accepted)} that got worse.")
        for change in accepted[:MOST_LISTED]:
            print(f"  {short(change.id)}: {change.how}")
    if unjudged := counts["error"] + counts["skipped"]:
        print(f"The run did not judge {counted(unjudged, 'case')}. Entries for those were left as they were.")
    return 0
