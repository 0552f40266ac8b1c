"""The offline installation of the README. `make test-releases` runs this."""

import sys
import zipfile

from tests.support import Ran, faults, vllm_python
from tests.test_install import clone, environment_over, output  # noqa: F401


def test_offline_from_wheels_beside_vllm(clone, tmp_path):  # noqa: F811
    programs = environment_over(
        vllm_python("0.35.0"), tmp_path / "env", hidden=("pytest", "xdist", "hypothesis", "tomlkit")
    )
    output("make", "wheels", f"PYTHON={sys.executable}", cwd=clone)
    before = set(output(programs / "pip", "freeze", "--all").splitlines())

    output(programs / "pip", "install", "--no-index", "--find-links", clone / "wheels", "turboquant-conformance")

    assert before < set(output(programs / "pip", "freeze", "--all").splitlines())
    (wheel,) = (clone / "wheels").glob("turboquant*.whl")
    tops = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name}
    assert tops == {"reference_backend", "reference_kernels", "tqconf"}
    assert "--tq-subject" not in output(programs / "python", "-m", "pytest", "--help", cwd=tmp_path)
    arguments = "-m", "sm120", "--tq-device", "cpu", "-k", "replayed_verify and ngram"
    ran = Ran(tmp_path, *arguments, command=[programs / "tqconf", "run"])
    assert (ran.status, faults(ran.report)) == (1, {"verify-graph-drops-context"}), ran.output
