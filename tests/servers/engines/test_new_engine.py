import shutil
import sys
from pathlib import Path

from tests import llama
from tests.support import ROOT, Ran, outcomes


def test_engine_in_one_new_file_runs_served_cases(tmp_path):
    for name in ("fixtures", "suites", "tqconf"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    server = f'{llama.llama_server()} -m "$1" -ctk "$2" -ctv "$2" --host "$3" --port "$4" -fa on -c 300 -t 1'
    (tmp_path / "toy-server").write_text(f"#!/bin/sh\nexec {server}\n")
    (tmp_path / "toy-server").chmod(0o755)
    (tmp_path / "toy.sh").write_text("./toy-server dense-canary --kv q4_0")
    arguments = "--tq-recipe=toy.sh", "suites/e2e", "-k", "control_copies or 200 or first_and_last or is_active"
    command = [sys.executable, "-m", "tqconf", "run"]  # which takes the copy in the current folder

    before = Ran(tmp_path, *arguments, command=command)
    shutil.copy(Path(__file__).with_name("toy_engine.py"), tmp_path / "tqconf" / "servers" / "engines")
    after = Ran(tmp_path, *arguments, command=command)

    assert before.status == 2, before.output
    assert (after.status, outcomes(after.report)) == (0, {"passed"}), after.output
    assert {result["requirement"] for result in after.report["results"]} == {"E2E-1", "E2E-2", "E2E-5", "E2E-6"}
