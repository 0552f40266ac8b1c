"""A real run leaves no planted secret in any file. Every planted secret holds PLANT."""

import os

import pytest

from tests import llama
from tests.support import ROOT, Ran, tqconf

pytestmark = pytest.mark.servers


def test_server_that_prints_its_variables_leaves_none_in_any_file(tmp_path):
    (server := tmp_path / "llama-server").write_text(
        f'#!/bin/sh\nenv >&2; echo "sent $GGML_PWD $NCCL_NEW $UNRELATED" >&2\nexec {llama.llama_server()} "$@"\n'
    )
    server.chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "NCCL_NEW": "PLANT-5", "UNRELATED": "PLANT6word"}
    recipe, junit = ROOT / "tests" / "launch" / "inputs" / "secrets.sh", tmp_path / "junit.xml"

    ran = Ran(tmp_path, f"--tq-recipe={recipe}", f"--junitxml={junit}", "-k", "test_copies and not long", **variables)
    tqconf("baseline", ran.folder / "report.json", "-o", expected := tmp_path / "expected.toml")

    texts = [file.read_text() for file in (junit, expected, *ran.folder.rglob("*")) if file.is_file()]
    assert all(words in "".join(texts) for words in ("sent *** *** ***", 'variables = "GGML_PWD=***'))
    assert "PLANT" not in "".join([ran.output, *texts])
