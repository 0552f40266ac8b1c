"""From a first run to a gate. `make test-versions` runs this in each of its environments."""

from tests.support import ROOT, Ran, outcomes, tqconf

FLAWED = ["--tq-subject=own_kernels:Flawed", "--tq-device=cpu", "-k", "not unusual", "suites/kernels/test_options.py"]


def test_reference_passes_all_three_layers(tmp_path):
    ran = Ran(tmp_path, "--tq-subject=reference", "-m", "sm120", "--tq-device=cpu", "-n", "2")

    assert (ran.status, ran.report["verdict"]) == (0, "pass"), ran.output
    assert {result["id"].split("/")[1] for result in ran.report["results"]} == {"kernels", "engine", "e2e"}
    assert (ran.folder / "report.html").exists()


def test_failures_are_reported_and_then_excused_by_their_baseline(tmp_path):
    kernels = ROOT / "tests" / "released" / "data"
    baseline, junit = tmp_path / "baseline.toml", tmp_path / "junit.xml"

    first = Ran(tmp_path, *FLAWED, f"--junitxml={junit}", PYTHONPATH=str(kernels))

    assert (first.status, "failed" in outcomes(first.report)) == (1, True), first.output
    assert "<failure" in junit.read_text()
    assert tqconf("baseline", first.folder, "-o", baseline).returncode == 0

    second = Ran(tmp_path, *FLAWED, f"--tq-baseline={baseline}", PYTHONPATH=str(kernels))

    assert (second.status, second.report["baseline"]["unmatched"]) == (0, []), second.output
