"""What released commits wrote opens whole. test_released.py and tests/long/test_released_runs.py use it in runs."""

import json
import shutil

import pytest
import tomlkit

from tests.released.files import DATA, RELEASES
from tqconf.report.baseline import Baseline
from tqconf.report.expectations import load_baseline, write_expectations
from tqconf.report.files import read_report, write_report
from tqconf.spec.floors import read_floors


def each(*names):
    paths = [path for name in names for path in sorted(DATA.glob(f"*/{name}"))]
    return pytest.mark.parametrize("path", paths, ids=[str(path.relative_to(DATA)) for path in paths])


def lost(stored, loaded, where=""):
    """Return the places at which `loaded` lacks a value of `stored`, or has another."""
    if isinstance(stored, dict) and isinstance(loaded, dict):
        return [place for key, value in stored.items() for place in lost(value, loaded.get(key, ...), f"{where}/{key}")]
    if isinstance(stored, list) and isinstance(loaded, list) and len(stored) == len(loaded):
        return [place for old, new in zip(stored, loaded, strict=True) for place in lost(old, new, where)]
    return [] if stored == loaded else [where]


@each("own-kernels.json", "served.json", "vllm.json", "check.json", "canary-plan.json")
def test_report_loses_no_field(path, tmp_path):
    stored = json.loads(path.read_text())
    stored["faults"] = {slug: {} for slug in stored["faults"]}  # their texts come from this release's catalog
    hidden_now = ["/scope/made_for/variables"] if "=rack seven" in path.read_text() else []

    write_report(report := read_report(path), tmp_path)

    assert lost(stored, json.loads((tmp_path / "report.json").read_text())) == hidden_now
    assert read_report(tmp_path) == report
    for page in ("report.md", "report.html"):
        assert all(result.id in (tmp_path / page).read_text() for result in report.failures())


@each("own-kernels.toml", "served.toml", "vllm.toml")
def test_expectations_file_loses_no_entry(path):
    stored, baseline = tomlkit.parse(path.read_text()).unwrap(), load_baseline(path)

    loaded = {case: {"refused": True} for case in baseline.refused}
    loaded |= {case: {"fails": way.name, "measured": way.measured} for case, way in baseline.failed.items()}
    for entry in stored["cases"].values():
        if "fails" in entry:
            entry["fails"] = entry["fails"].partition(":")[0]
    assert (lost(stored["cases"], loaded), len(loaded)) == ([], len(stored["cases"]))
    assert stored.get("made_for", {}).keys() <= baseline.made_for.keys()
    assert baseline.left_out == Baseline.of(read_report(path.with_suffix(".json")), "").left_out


@each("own-kernels.toml", "served.toml", "vllm.toml")
def test_expectations_file_can_be_updated_from_its_own_report(path, tmp_path):
    report = read_report(path.with_suffix(".json"))
    shutil.copy(path, tmp_path)

    updated = write_expectations(report, tmp_path / path.name)

    expected = Baseline.of(report, path.name)
    assert (updated.failed, updated.refused, updated.made_for) == (expected.failed, expected.refused, expected.made_for)


@pytest.mark.parametrize("release", RELEASES)
def test_floors_lose_no_field(release):
    path = DATA / release / "floors.toml"

    loaded = [floor.model_dump() for floor in read_floors(path).speeds]

    assert loaded == tomlkit.parse(path.read_text()).unwrap()["speeds"] != []
