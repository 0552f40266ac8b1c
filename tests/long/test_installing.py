"""The README's install commands, beside real vLLM."""

import os
import shutil
import sys
import zipfile

import pytest
import tomlkit

from tests.installing import UV, clone, commands_under, files_in, output
from tests.support import ROOT, Ran, faults
from tqconf.builds.installing import TOOLS

pytestmark = pytest.mark.installing

WITHOUT_NETWORK = ["unshare", "--map-root-user", "--net"]


@pytest.fixture
def environment(overridden_vllm, tmp_path, monkeypatch):
    """An activated copy."""
    folder = tmp_path / "venv"
    output("cp", "--archive", "--link", overridden_vllm, folder)
    monkeypatch.setenv("PATH", f"{folder / 'bin'}:{os.environ['PATH']}")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    yield folder
    shutil.rmtree(folder)


def test_online_install_changes_no_package(environment, tmp_path):
    before = files_in(environment)
    command = commands_under("README.md", "# turboquant-conformance")[0]

    output("sh", "-c", command, cwd=clone(tmp_path / "checkout"))

    assert len(before - files_in(environment)) == 0
    assert "--tq-subject" in output("tqconf", "run", "--help", cwd=tmp_path)
    assert "--tq-subject" not in output("python", "-m", "pytest", "--help", cwd=tmp_path)


def test_offline_install_changes_no_package_and_the_suite_finds_a_fault(environment, checkout_with_wheels, tmp_path):
    before = files_in(environment)
    (command,) = commands_under("README.md", "## Offline")
    shutil.copytree(checkout_with_wheels / "wheels", tmp_path / "wheels")

    output(*WITHOUT_NETWORK, "sh", "-c", command, cwd=tmp_path)

    assert len(before - files_in(environment)) == 0
    arguments = "-m", "sm120", "--tq-device", "cpu", "-k", "replayed_verify and ngram"
    ran = Ran(tmp_path, *arguments, command=["tqconf", "run"])
    assert (ran.status, faults(ran.report)) == (1, {"verify-graph-drops-context"}), ran.output


def test_wheel_has_only_the_three_packages(checkout_with_wheels):
    (wheel,) = checkout_with_wheels.glob("wheels/turboquant*.whl")

    tops = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name}

    assert tops == {"reference_backend", "reference_kernels", "tqconf"}


def resolve(requirements, *options):
    command = [UV, "pip", "compile", "-", "--python", sys.executable, "--no-header", "--no-annotate", *options]
    return set(output(*command, stdin="\n".join(requirements)).split())


@pytest.mark.parametrize("cpu", ["x86_64", "aarch64"])
@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12", "3.13", "3.14"])
def test_wheels_serve(checkout_with_wheels, tmp_path, python, cpu):
    (of_vllm := tmp_path / "of-vllm.txt").write_text("numpy\npyyaml")
    machine = ["--python-version", python, "--python-platform", f"{cpu}-manylinux_2_28"]
    offline = ["--no-index", "--find-links", checkout_with_wheels / "wheels", "--only-binary", ":all:"]

    pins = resolve(TOOLS, *machine, *offline, "--excludes", of_vllm)

    assert {"hypothesis", "pytest", "shfmt-py"} <= {pin.partition("==")[0] for pin in pins}


@pytest.mark.parametrize("release", ["0.20.0", "0.21.0", "0.23.0", "0.24.0", "0.26.0", "0.30.0", "0.35.0"])
def test_release_has_the_other_dependencies_and_ours_move_none_of_its_packages(release):
    """The Makefile installs the two together."""
    ours = list(tomlkit.parse((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])

    alone, with_tools, with_all = (resolve([f"vllm=={release}", *more]) for more in ([], TOOLS, ours))

    assert alone <= with_all
    assert with_tools == with_all
