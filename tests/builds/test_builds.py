"""The environments that `matrix` and `bisect` build, with real uv and empty packages."""

import sys

import pytest

from tests.installing import UV, output, write_empty_wheel
from tqconf.builds import installing as builds


@pytest.fixture(autouse=True)
def index(tmp_path, monkeypatch):
    """Stand in for PyPI. On its own, vLLM would take a newer `packaging` than pytest does."""
    folder = tmp_path / "index"
    write_empty_wheel(folder, "vllm", "0.1", ["packaging"])
    write_empty_wheel(folder, "pytest", "9", ["packaging<26"])
    for name, version in [("packaging", "24"), ("packaging", "25"), ("packaging", "26"), ("pytest", "7")]:
        write_empty_wheel(folder, name, version)
    (tmp_path / "uv.toml").write_text(f'no-index = true\nfind-links = ["{folder}"]\ncache-dir = "{tmp_path / "uv"}"')
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    monkeypatch.setattr(builds, "CACHE", tmp_path / "cache")
    monkeypatch.setattr(builds, "TOOLS", ["pytest>=8"])


def versions_for(build):
    program = "from importlib.metadata import version; print(version('packaging'), version('pytest'))"
    packaging, pytest = output(builds.Build.parse(str(build)).prepare_python(), "-I", "-c", program).split()
    return {"packaging": packaging, "pytest": pytest}


def test_release_gets_the_packages_that_it_would_get_alone():
    assert versions_for("0.1") == {"packaging": "26", "pytest": "9"}


def test_no_package_of_a_virtual_environment_is_hidden_but_its_old_pytest(tmp_path):
    output(UV, "venv", "--python", sys.executable, tmp_path / "env")
    output(UV, "pip", "install", "--python", tmp_path / "env", "vllm", "packaging==24", "pytest==7")

    assert versions_for(tmp_path / "env") == {"packaging": "24", "pytest": "9"}
