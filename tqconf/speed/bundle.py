"""Write the floors that a run has measured, and pack them with its report for the maintainers."""

import re
import zipfile
from pathlib import Path
from statistics import median

from tqconf.report.model import Report, Result
from tqconf.spec.floors import record_floors
from tqconf.speed.calibration import floors_of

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


def write_floors(report: Report, folder: Path) -> int:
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


def pack(folder: Path, archive: Path) -> None:
    """Zip the folder's files without the home folder, which has the user's name in it. They have no secrets."""
    home = re.compile(rf"(?<![\w/]){re.escape(str(Path.home()))}(?=/)")
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as packed:
        for file in sorted(path for path in folder.rglob("*") if path.is_file()):
            text = file.read_text(encoding="utf-8", errors="replace")
            packed.writestr(str(file.relative_to(folder)), home.sub("~", text))
