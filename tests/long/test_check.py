"""The verdicts of `tqconf check` on real builds of vLLM and llama-server, with no GPU."""

import json
import os
import re
import sys

import pytest

from tests import llama
from tests.support import ROOT, faults, tqconf, vllm_python
from tools.cures import CURES
from tools.mutant import load_mutants
from tools.planting import EditedBuild

G, H, P = "verify-graph-drops-context", "verify-trusts-host-lengths", "prefill-drops-cached-prefix"
FILES = {
    "mtp-defaults.sh": {G, H},
    "with-workarounds.sh": set(),
    "spec-flags.sh": {G, H, P},
    "with-config.sh": {G, H, P},
    "compose.yml": {G, H, P},
    "deployment.yaml": {H},
    "server.log": {G, H, P},
    "secrets.sh": {P},
}


def check(folder, file, *options, release="0.35.0", edits=(), **variables):
    """Return the finished command, and the faults of its report."""
    python = vllm_python(release)
    if edits:
        EditedBuild("vllm", edits, python).write(folder)
        variables["PYTHONPATH"] = str(folder)
    options = ["-m", "sm120", "--tq-device=cpu", f"--tq-report={folder}/report", *options]
    done = tqconf("check", ROOT / "tests" / "launch" / file, "--", *options, python=python, env=os.environ | variables)
    print(done.stdout, done.stderr)
    return done, faults(json.loads((folder / "report" / "report.json").read_text()))


@pytest.mark.parametrize("file", FILES)
def test_file_on_the_stock_build(tmp_path, file):
    done, found = check(tmp_path, file)

    assert (done.returncode, found) == (1 if FILES[file] else 0, FILES[file])
    assert ("The smallest change that makes it safe" in done.stdout) == bool(FILES[file])
    assert "PLANT" not in done.stdout + done.stderr + "".join(f.read_text() for f in tmp_path.glob("report/*.*"))


def test_change_is_the_smallest_and_the_others_are_offered(tmp_path):
    done, _ = check(tmp_path, "mtp-defaults.sh")

    assert re.search(r"^-.*--speculative-config", done.stdout, re.MULTILINE)
    assert "  -cc.cudagraph_mode=PIECEWISE, --no-async-scheduling\n    It gives up" in done.stdout
    assert "  TQCONF_BACKEND=1\n    It gives up" in done.stdout
    assert re.search(f"not reached: .*{P}", done.stdout, re.DOTALL)


@pytest.mark.parametrize("build", [{"edits": CURES}, {"TQCONF_BACKEND": "1"}], ids=["cured", "backend"])
def test_answer_follows_the_build(tmp_path, build):
    done, found = check(tmp_path, "mtp-defaults.sh", **build)

    assert (done.returncode, found) == (0, set())


def test_older_release_has_its_own_faults(tmp_path):
    done, found = check(tmp_path, "mtp-defaults.sh", release="0.21.0")

    assert done.returncode == 1
    # With speculation, it captures only verify steps. So nothing is reserved for a step of one token.
    assert found == {G, H, "workspace-locked-prefill", "workspace-locked-decode"}


def test_planted_fault_makes_a_safe_file_unsafe(tmp_path):
    mutant = next(one for one in load_mutants() if one.name == "vllm-engine/cached-keys-not-rotated-back")

    done, found = check(tmp_path, "with-workarounds.sh", edits=mutant.edits)

    assert (done.returncode, found) == (1, set())
    assert "ENG-7 mismatch" in done.stdout


def test_run_that_leaves_cases_out_is_never_safe(tmp_path):
    done, _ = check(tmp_path, "mtp-defaults.sh", "-k", "test_distortion")

    assert done.returncode == 3
    assert "COULD NOT TELL" in done.stdout


def test_llama_server_with_a_fault_that_needs_speculation_is_told_to_drop_it(tmp_path):
    stuck = f'exec {sys.executable} {ROOT}/tests/e2e/stuck_server.py "$@"'
    script = f'#!/bin/sh\ncase "$*" in *ngram*) {stuck};; esac\nexec {llama.llama_server()} "$@"\n'
    (tmp_path / "llama-server").write_text(script)
    (tmp_path / "llama-server").chmod(0o755)
    (tmp_path / "run.sh").write_text(f"llama-server -m a.gguf -t 1 -c 200 {llama.QUANTIZED} --spec-type ngram-simple\n")
    path = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}

    done = tqconf("check", "run.sh", "--", "--tq-report=report", cwd=tmp_path, env=os.environ | path)

    assert done.returncode == 1, done.stdout + done.stderr
    assert "UNSAFE: run.sh" in done.stdout
    assert f"\n+llama-server -m a.gguf -t 1 -c 200 {llama.QUANTIZED}\n" in done.stdout
    assert json.loads((tmp_path / "report" / "report.json").read_text())["verdict"] == "fail"


def test_isolate_names_what_fails(tmp_path):
    recipe = llama.recipe(tmp_path, f"-ctk q4_0 -ctv q4_0 -fa off -c 200 {llama.NGRAM}")

    done = tqconf("isolate", recipe, "--logs", tmp_path)

    assert done.returncode == 1, done.stderr
    assert "right  an unquantized cache" in done.stdout
    assert "Smallest failing combination: TurboQuant\n" in done.stdout
