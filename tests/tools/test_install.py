"""The installer, with real pip and empty packages. tests/long/test_installing.py has real vLLM."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.installing import files_in, output, write_empty_wheel
from tests.support import ROOT


@pytest.fixture(scope="module")
def with_pip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("with-pip")
    output(sys.executable, "-m", "venv", folder)
    return folder


@pytest.fixture
def site(with_pip, tmp_path):
    (site,) = shutil.copytree(with_pip, tmp_path / "env", symlinks=True).glob("lib/*/site-packages")
    return site


@pytest.fixture
def wheels(tmp_path):
    folder = tmp_path / "wheels"
    write_empty_wheel(folder, "turboquant_conformance", "1", ["torch", "triton", "pytest>=8"])
    write_empty_wheel(folder, "pytest", "8", ["packaging>=20"])
    write_empty_wheel(folder, "pytest", "9", ["packaging>=24"])
    for name, version in [("packaging", "26"), ("nccl", "2.30"), ("triton", "3")]:
        write_empty_wheel(folder, name, version)
    shutil.copy(ROOT / "tools" / "install.py", folder)
    return folder


def preinstall(site, *package):
    zipfile.ZipFile(write_empty_wheel(site.parents[3] / "own", *package)).extractall(site)


def install(site, wheels):
    command = [site.parents[2] / "bin" / "python", wheels / "install.py"]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": ""}, capture_output=True, text=True)


def test_only_what_is_missing_is_added_in_a_version_that_fits(site, wheels):
    preinstall(site, "torch", "2.9.0.dev1+cu130", ["nccl==2.30", "cudnn"])
    preinstall(site, "nccl", "2.31")
    preinstall(site, "pytorch_triton", "3+git1")
    preinstall(site, "packaging", "23")
    preinstall(site, "distro_info", "1.1build1")
    before, packages = files_in(site), set(site.glob("*.dist-info"))

    done = install(site, wheels)

    assert done.returncode == 0, done.stderr
    assert before < files_in(site)
    assert {path.stem for path in set(site.glob("*.dist-info")) - packages} == {"pytest-8", "turboquant_conformance-1"}


def test_package_that_is_too_old_is_named_and_nothing_changes(site, wheels):
    preinstall(site, "torch", "2.14")
    preinstall(site, "pytest", "7.4")
    before = files_in(site)

    done = install(site, wheels)

    assert (done.returncode, files_in(site)) == (1, before)
    assert "pytest>=8" in done.stdout
    assert "pytest==7.4" in done.stdout


def test_python_without_pip_borrows_its_own_wheel_of_it(site, wheels):
    preinstall(site, "torch", "2.9.0")
    for folder in site.glob("pip*"):
        shutil.rmtree(folder)

    done = install(site, wheels)

    assert done.returncode == 0, done.stderr
    assert (len(list(site.glob("turboquant_conformance-*"))), list(site.glob("pip*"))) == (1, [])
