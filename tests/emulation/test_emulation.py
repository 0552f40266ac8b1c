import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.parametrize("file", ["emulated_checks.py", "native_checks.py"])
def test_stand_ins_for_a_gpu(file):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"tests/emulation/{file}"]

    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout
