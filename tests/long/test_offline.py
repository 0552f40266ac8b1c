"""The offline installation of the README. `make test-releases` runs this."""

import sys
import zipfile

from tests.installing import clone, environment_over, output
from tests.support import Ran, faults, vllm_python


def test_offline_from_wheels_beside_vllm(tmp_path):
    checkout = clone(tmp_path / "checkout")
    programs = environment_over(
        vllm_python("0.35.0"), tmp_path / "env", hidden=("pytest", "xdist", "hypothesis", "tomlkit")
    )
    output("make", "wheels", f"PYTHON={sys.executable}", cwd=checkout)
    before = set(output(programs / "pip", "freeze", "--all").splitlines())

    output(programs / "pip", "install", "--no-index", "--find-links", checkout / "wheels", "turboquant-conformance")

    assert before < set(output(programs / "pip", "freeze", "--all").splitlines())
    (wheel,) = (checkout / "wheels").glob("turboquant*.whl")
    tops = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name}
    assert tops == {"reference_backend", "reference_kernels", "tqconf"}
    assert "--tq-subject" not in output(programs / "python", "-m", "pytest", "--help", cwd=tmp_path)
    arguments = "-m", "sm120", "--tq-device", "cpu", "-k", "replayed_verify and ngram"
    ran = Ran(tmp_path, *arguments, command=[programs / "tqconf", "run"])
    assert (ran.status, faults(ran.report)) == (1, {"verify-graph-drops-context"}), ran.output
