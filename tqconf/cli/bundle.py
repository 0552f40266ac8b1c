"""`tqconf bundle`: one run of the gate, with the floors that it measured, in one file to send to the maintainers."""

import re
from argparse import Namespace
from pathlib import Path

from tqconf.deploy.machine_checks import as_text, check_machine
from tqconf.outcomes.errors import HarnessError
from tqconf.report.model import EXIT_CODES
from tqconf.runner.runs import run_cases
from tqconf.speed.bundle import pack, write_floors
from tqconf.text.bad_input import BadInput
from tqconf.text.output import redacted


def main(options: Namespace) -> int:
    folder: Path = options.output.absolute()
    archive = folder.with_name(f"{folder.name}.zip")
    if unfit := re.search(r"--tq-(report|server|device[= ]cpu)", " ".join(options.pytest)):
        raise BadInput(f"a bundle is of this machine's GPU, and has its own report: drop {unfit[0]}")
    if taken := next((path for path in (folder, archive) if path.exists()), None):
        raise BadInput(f"{taken} exists already: remove it, or choose another folder with -o")
    gpus, remarks = check_machine()
    if not gpus:
        raise HarnessError(f"a bundle needs a GPU: {remarks[0][1]}")
    print(as_text(remarks), end="", flush=True)

    report = run_cases(options.pytest, folder)

    (folder / "doctor.txt").write_text(redacted(as_text(remarks)), encoding="utf-8")
    speeds = write_floors(report, folder) if "gpu" in report.environment else 0
    pack(folder, archive)
    print(f"Wrote {archive}, with the verdict {report.verdict} and {speeds} speeds. Please send it, whatever it says.")
    return EXIT_CODES["incomplete" if report.verdict == "pass" and not speeds else report.verdict]
