"""What `matrix` reuses, shows and touches. Its environment here has an empty vLLM, so no case passes."""

import subprocess
import sys

import pytest

from tests import scripted_gpus
from tests.report.test_baseline import report
from tqconf.builds import reports as build_reports
from tqconf.builds.installing import SUITE_PACKAGES, copy_package
from tqconf.cli import matrix


@pytest.fixture
def site(tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    files = {
        "vllm/__init__.py": "",
        "patches.py": "",
        "patches-1.dist-info/METADATA": "Name: patches\nVersion: 1\n",
        "patches-1.dist-info/entry_points.txt": "[vllm.general_plugins]\nmine = patches:apply\n",
    }
    for name, text in files.items():
        (site / name).parent.mkdir(exist_ok=True)
        (site / name).write_text(text)
    return site


def another_gpu(site, monkeypatch):
    scripted_gpus.install(monkeypatch, [scripted_gpus.RTX_3090])


CHANGES = {
    "plugin": lambda site, monkeypatch: (site / "patches.py").write_text("changed"),
    "vllm": lambda site, monkeypatch: (site / "vllm" / "new.py").write_text("changed"),
    "package": lambda site, monkeypatch: (site / "patches-1.dist-info/METADATA").write_text(
        "Name: patches\nVersion: 2"
    ),
    "backend": lambda site, monkeypatch: monkeypatch.setenv("TQCONF_BACKEND", "1"),
    "gpu": another_gpu,
}


@pytest.mark.parametrize("change", CHANGES)
def test_verdict_is_reused_only_while_nothing_has_changed(site, monkeypatch, change):
    def inputs():
        return build_reports._inputs(str(site.parents[2] / "bin" / "python"), None, [])

    scripted_gpus.install(monkeypatch, [scripted_gpus.RTX_5090])
    before = inputs()
    assert inputs() == before

    CHANGES[change](site, monkeypatch)

    assert inputs() != before


def test_oracle_and_backend_count_as_the_suite():
    assert {path.name for path in SUITE_PACKAGES if path.is_dir()} >= {"reference_kernels", "reference_backend"}


def test_plugin_that_rewrites_vllm_changes_only_the_copy(site, tmp_path):
    (copy_package(site / "vllm", tmp_path / "copy") / "__init__.py").write_text("patched")

    assert (site / "vllm" / "__init__.py").read_text() == ""


def test_fault_that_is_hidden_or_not_selected_is_not_shown_as_absent():
    builds = {
        "has": report(),
        "fixed": report(known={"outcome": "passed"}),
        "hidden": report(known={"fault": "capture-host-read"}),
        "deselected": report(known=None),
    }

    assert "| `verify-graph-drops-context` | X | . | ? | ? |" in matrix._table(builds)
