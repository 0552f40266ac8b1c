import subprocess
import sys

from tests.support import ROOT


def test_prefill_kernels():
    checks = "tests/reference_kernels/prefill_checks.py"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", checks]

    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout
