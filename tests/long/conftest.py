import re
import shutil
import sys

import pytest

from tests.installing import UV, clone, output
from tests.support import vllm_python


@pytest.fixture(scope="session")
def overridden_vllm(tmp_path_factory):
    """An environment like that of vLLM's image: it has pip, and another NCCL than torch pins. It can be moved."""
    folder = tmp_path_factory.mktemp("overridden") / "venv"
    pinned = re.search(r"nvidia-nccl-\S+", output(UV, "pip", "freeze", "--python", vllm_python("0.35.0")))[0]
    overrides = folder.with_name("overrides.txt")
    overrides.write_text(pinned.replace("==", "!="))
    output(UV, "venv", "--relocatable", "--python", sys.executable, folder)
    output(UV, "pip", "install", "--python", folder, "--overrides", overrides, "vllm==0.35.0", "pip")
    assert pinned not in output(UV, "pip", "freeze", "--python", folder).split()
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def checkout_with_wheels(tmp_path_factory):
    checkout = clone(tmp_path_factory.mktemp("with-wheels"))
    output("make", "wheels", f"PYTHON={sys.executable}", cwd=checkout)
    return checkout
