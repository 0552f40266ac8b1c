"""Files that released commits wrote, in a folder of `data/` for each. Never edit them: a later release adds its own.

Only the absolute paths in the reports were changed. `cases/` and `names.json` list what each release added.
The files beside those folders are the inputs of these runs, with the arguments below.
"""

from pathlib import Path

from tqconf.report.expectations import load_baseline
from tqconf.report.files import read_report
from tqconf.report.identity import differences

DATA = Path(__file__).with_name("data")
RELEASES = ["46f07dd", "16d9681"]
ARGUMENTS = {
    "own-kernels": [
        *("--tq-subject=own_kernels:Flawed", "--tq-device=cpu", "-k", "not unusual", "suites/kernels/test_options.py"),
        "suites/kernels/test_distortion.py::test_distortion_of_gaussian_vectors",
    ],
    "served": [
        *("--tq-recipe=unquantized.yaml", "--tq-device=cpu"),
        *(f"suites/e2e/test_{name}.py" for name in ("active", "limits", "drafting")),
    ],
    "vllm": [  # on 0.35.0
        *("-m", "sm86", "--tq-device=cpu", "suites/kernels/test_format.py", "suites/e2e/test_limits.py"),
        "suites/kernels/test_options.py::test_scoring_option",
        "suites/kernels/test_options.py::test_gemma_4_global_layer",
        "suites/kernels/test_options.py::test_unusual_head_size[preset=4bit_nc-head_size=96]",
        "suites/engine/test_paths.py::test_batch[cached=24+0-new=4+32]",
        "suites/engine/test_paths.py::test_pages_with_gaps_on_each_path",
    ],
}


def assert_each_baseline_excuses(name, ran):
    """Check a new run against the report and the expectations file that each release made of the same run."""
    report = read_report(ran.folder)
    for path in (DATA / release / f"{name}.{kind}" for release in RELEASES for kind in ("json", "toml")):
        baseline = load_baseline(path)
        found = baseline.compare(report)
        assert differences(baseline.made_for, report.scope.made_for) == [], path
        assert (found.worse, found.fixed, found.unmatched) == ([], [], []), path
        assert found.as_expected == len(baseline.failed) > 0, path
