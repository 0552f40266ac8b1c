"""`tqconf bundle`: one run of the gate, with the floors that it measured, in one file to send to the maintainers."""

import re
import zipfile
from argparse import Namespace
from pathlib import Path
from statistics import median

from tqconf.cli.calibrate import floors_of
from tqconf.cli.doctor import as_text, check_machine
from tqconf.runner.runs import run_cases
from tqconf.outcomes.errors import HarnessError
from tqconf.text.bad_input import BadInput
from tqconf.text.output import redacted
from tqconf.report.model import EXIT_CODES, Report, Result
from tqconf.spec.floors import record_floors

SHIPPED_SHARE = 0.5  # a shipped floor has to hold on other people's machines too


def _ratio_entry(target: str | None, timed: list[Result]) -> str | None:
    """Return the lines of fixtures/architectures.yaml for the lowest speed over a control's, if any was measured."""
    usual = [result for result in timed if "ballast" not in result.facts and "fallback" not in result.facts]
    compared = [result for result in usual if result.series.get("control")]
    if not compared:
        return None
    lowest = min(median(result.series["tested"]) / median(result.series["control"]) for result in compared)
    source = f"measured: {lowest:.2f} on {compared[0].facts['card']}"
    return f"{target}:\n  over_control: {SHIPPED_SHARE * lowest:.2g}  # {source}\n"


def _write_floors(report: Report, folder: Path) -> int:
    """Write the owner's floors and the maintainers', and return how many speeds they are from."""
    trusted = [result for result in report.results if result.has_trusted_speed]
    if own := floors_of(trusted):
        record_floors(folder / "floors.toml", own)
    # The output of a case that is only too slow was right, and on a new GPU it may be the floor that is wrong.
    timed = trusted + [result for result in report.results if result.symptom == "too-slow"]
    if shipped := floors_of(timed, SHIPPED_SHARE):
        (folder / "fixtures").mkdir()
        record_floors(folder / "fixtures" / "floors.toml", shipped)
    if entry := _ratio_entry(report.scope.target, timed):
        (folder / "fixtures" / "architectures.yaml").write_text(entry, encoding="utf-8")
    return len(shipped)


def _pack(folder: Path, archive: Path) -> None:
    """Zip the folder's files without the home folder, which has the user's name in it. They have no secrets."""
    home = re.compile(rf"(?<![\w/]){re.escape(str(Path.home()))}(?=/)")
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as packed:
        for file in sorted(path for path in folder.rglob("*") if path.is_file()):
            text = file.read_text(encoding="utf-8", errors="replace")
            packed.writestr(str(file.relative_to(folder)), home.sub("~", text))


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
    speeds = _write_floors(report, folder) if "gpu" in report.environment else 0
    _pack(folder, archive)
    print(f"Wrote {archive}, with the verdict {report.verdict} and {speeds} speeds. Please send it, whatever it says.")
    return EXIT_CODES["incomplete" if report.verdict == "pass" and not speeds else report.verdict]
