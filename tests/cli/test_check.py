"""`tqconf check`, as far as it needs no build. tests/long/test_check.py has its verdicts."""

import json
import os
from pathlib import Path

import pytest

from tests import llama
from tests.support import ROOT
from tqconf.cli import main
from tqconf.cli.judging import VariantResults
from tqconf.core.errors import BadInput
from tqconf.report.model import Report, Result, Scope
from tqconf.servers.checked import Checked
from tqconf.servers.recipe_files import read_launch
from tqconf.spec.models import model_config, text_config

LAUNCH = ROOT / "tests" / "launch"
QUANTIZED = "--kv-cache-dtype turboquant_4bit_nc"


def checked(folder, text):
    (folder / "run.sh").write_text(text)
    return Checked.of(read_launch(str(folder / "run.sh")))


@pytest.fixture
def model(tmp_path):
    config = model_config("qwen3-8b") | {"num_key_value_heads": 2, "quantization_config": {}, "auto_map": {"a": "b"}}
    (tmp_path / "qwen3.6-27b").mkdir()
    (tmp_path / "qwen3.6-27b" / "config.json").write_text(json.dumps(config))
    return tmp_path / "qwen3.6-27b"


@pytest.mark.parametrize(
    ("command", "kv_heads", "source"),
    [
        ("vllm serve {model}", 2, "its shape is from {model}/config.json"),
        ("docker run -v {model}:/m vllm/vllm-openai --model /m", 2, "its shape is from {model}/config.json"),
        ("vllm serve example/Qwen3-8B-AWQ", 8, "that of qwen3-8b in the suite's table"),
        ("vllm serve example/Unheard-Of", 4, "qwen3.6-27b is ASSUMED"),
    ],
)
def test_shape_comes_from_the_config_then_from_the_table(tmp_path, model, command, kv_heads, source):
    found = checked(tmp_path, f"{command.format(model=model)} {QUANTIZED}")

    assert text_config(found.model)["num_key_value_heads"] == kv_heads
    assert source.format(model=model) in found.model_source
    assert not found.model.keys() & {"quantization_config", "auto_map"}


@pytest.mark.parametrize(("text", "cause"), [("{", "not valid JSON"), ("[]", "no model_type"), ("{}", "no model_type")])
def test_broken_config_is_refused(tmp_path, model, text, cause):
    (model / "config.json").write_text(text)

    with pytest.raises(BadInput, match=cause):
        checked(tmp_path, f"vllm serve {model} {QUANTIZED}")


def test_nothing_that_names_code_is_passed_on(tmp_path):
    variables = "LD_PRELOAD=a.so PYTHONPATH=/a VLLM_LOGGING_CONFIG_PATH=/a VLLM_USE_V2_MODEL_RUNNER=0"
    found = checked(tmp_path, f"{variables} vllm serve a/b {QUANTIZED} --worker-cls a.B --middleware a.b")

    assert found.recipe.environment == (("VLLM_USE_V2_MODEL_RUNNER", "0"),)
    assert found.recipe.flags.words == QUANTIZED.split()
    assert set(found.left_out) == {"--worker-cls", "--middleware", "LD_PRELOAD", "PYTHONPATH"}


@pytest.mark.parametrize(
    ("file", "status", "words"),
    [
        ("branching-script.sh", 2, "line"),
        ("duplicate-key.yaml", 2, "flags"),
        ("compose.yml", 3, "the file runs the image vllm/vllm-openai:nightly, which was not checked"),
        ("deployment.yaml", 3, "HAMi's CUDA_DEVICE_MEMORY_LIMIT_0"),
        ("secrets.sh", 3, "run-in-image.sh vllm/vllm-openai check"),
    ],
)
def test_file_that_cannot_be_checked_here(capsys, file, status, words):
    assert main(["check", str(LAUNCH / file)]) == status

    output = "".join(capsys.readouterr())
    assert words in output
    assert "PLANT" not in output


def test_flags_of_a_fork_are_not_judged_on_another_llama_server(capsys, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(llama.llama_server()).parent), prepend=os.pathsep)

    assert main(["check", str(LAUNCH / "fork-flag.sh")]) == 3

    assert "the installed llama-server has no -ct" in capsys.readouterr().out


def test_variant_is_right_only_if_all_of_its_own_cases_were_judged():
    outcomes = {"a": "passed", "a+b": "failed", "c": "error", "d": "unsupported"}
    results = [Result(f"x::y[deployment={name}-option=z]", "ENG-2", outcome) for name, outcome in outcomes.items()]
    report = Report({}, Scope(None, True, "", 0, []), {}, [*results, Result("x::z[server=c]", "E2E-2", "passed")])

    assert [name for name in [*outcomes, "e"] if VariantResults.of(report, name).is_right] == ["a"]
