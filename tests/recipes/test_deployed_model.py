"""Where a deployment's model gets its shape from."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tqconf.canaries import CANARIES, Canary
from tqconf.canaries.files import GGUF, cached_canary
from tqconf.recipes import deployed_model
from tqconf.recipes.deployed_model import find_model
from tqconf.recipes.recipe_files import read_launch
from tqconf.spec.models import model_config, model_named_in, text_config
from tqconf.text.bad_input import BadInput

CONFIG = model_config("qwen3-8b") | {"num_key_value_heads": 2, "auto_map": {"a": "b"}}


@pytest.fixture(autouse=True)
def _no_hub(monkeypatch):
    monkeypatch.setattr(deployed_model, "_from_the_hub", lambda name, launch: None)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "Qwen3.6-27B").mkdir()
    (tmp_path / "Qwen3.6-27B" / "config.json").write_text(json.dumps(CONFIG))
    return tmp_path / "Qwen3.6-27B"


def model_of(tmp_path, command, config_file=None):
    (tmp_path / "run.sh").write_text(command)
    return find_model(read_launch(str(tmp_path / "run.sh")), config_file)


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        ("Qwen/Qwen3.8-27B", "qwen3.8-27b"),
        ("Lorbus/Qwen3.6-27B-int4-AutoRound", "qwen3.6-27b"),
        ("/models/Qwen_Qwen3-8B-Q4_K_M.gguf", "qwen3-8b"),
        ("/hub/models--Qwen--Qwen3.5-122B-A10B-FP8/snapshots/0a1b", "qwen3.5-122b"),
        ("google/gemma-4-31B-it", "gemma-4"),
        *((name, None) for name in ("google/gemma-4-E2B-it", "google/gemma-3-4b", "nvidia/Nemotron-H-8B")),
        *((name, None) for name in ("a/Qwen3.6-27B-DFlash", "a/Qwen3-8B-pruned", "/Qwen3-8B/other", "a/Qwen3.8-B")),
    ],
)
def test_name_stands_for_an_entry_only_if_it_can_mean_no_other_shape(name, entry):
    assert model_named_in(name) == entry


@pytest.mark.parametrize(
    ("command", "kv_heads", "layers"),
    [
        ("vllm serve {folder}", 2, 8),
        ("docker run -v {folder}:/m vllm/vllm-openai --model /m", 2, 8),
        ("vllm serve Qwen/Qwen3.8-27B --hf-config-path {folder}", 2, 8),
        ("vllm serve example/Qwen3-8B-AWQ", 8, 36),
        ("vllm serve example/Qwen3.8-27B-W4A16", 4, 64),
    ],
)
def test_shape_comes_from_the_config_then_from_the_table(tmp_path, folder, command, kv_heads, layers):
    text = text_config(model_of(tmp_path, command.format(folder=folder)).config)

    assert (text["num_key_value_heads"], text["num_hidden_layers"]) == (kv_heads, layers)
    assert "auto_map" not in text


def test_unknown_model_has_no_shape_until_the_user_gives_its_config(tmp_path, folder):
    assert model_of(tmp_path, "vllm serve google/gemma-2-9b-it") is None
    assert model_of(tmp_path, "vllm serve google/gemma-2-9b-it", folder).canary == Canary("dense", 32, 2)


def test_gguf_gives_its_own_shape_whatever_its_name(tmp_path):
    (tmp_path / "Qwen3-8B.gguf").symlink_to(cached_canary(CANARIES["hybrid"], gguf=True) / GGUF)

    model = model_of(tmp_path, "llama-server -m Qwen3-8B.gguf")

    assert (model.canary, model.head_dim, model.unlike(model.canary)) == (CANARIES["hybrid"], 256, [])


@pytest.mark.parametrize(
    ("change", "differences"),
    [
        ({"sliding_window": 4096, "use_sliding_window": False}, []),
        ({"head_dim": 64}, ["heads of 64"]),
        ({"sliding_window": 4096, "attn_logit_softcapping": 50.0}, ["sliding_window", "attn_logit_softcapping"]),
    ],
)
def test_what_no_canary_has_is_named(tmp_path, folder, change, differences):
    (folder / "config.json").write_text(json.dumps(CONFIG | change))
    model = model_of(tmp_path, f"vllm serve {folder}")

    assert model.unlike(model.canary) == differences


@pytest.mark.parametrize(
    ("name", "quantization", "bits"),
    [
        ("Qwen3-8B", None, 16),
        ("Qwen3-8B-FP8", None, 8),
        ("Qwen3-8B-GPTQ-Int8", None, 8),
        ("Qwen3-8B-AWQ", None, 4),
        ("any", {"quant_method": "gptq", "bits": 3}, 3),
        ("any", {"quant_method": "fp8"}, 8),
    ],
)
def test_bits_of_the_weights(tmp_path, folder, name, quantization, bits):
    (folder / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": quantization}))

    assert model_of(tmp_path, f"vllm serve a/{name}", folder if quantization else None).weight_bits == bits


@pytest.mark.parametrize(
    ("text", "cause"),
    [("{", "not valid JSON"), ("[]", "no model_type"), ("{}", "no model_type"), ('{"model_type": "a"}', "heads")],
)
def test_broken_config_is_refused(tmp_path, folder, text, cause):
    (folder / "config.json").write_text(text)

    with pytest.raises(BadInput, match=cause):
        model_of(tmp_path, f"vllm serve {folder}")


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200 if self.path.startswith("/example/new/resolve/") else 404)
        headers = {"X-Repo-Commit": "a" * 40, "ETag": '"b"', "Content-Length": str(len(json.dumps(CONFIG)))}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(json.dumps(CONFIG).encode())


@pytest.mark.parametrize(("name", "found"), [("example/new", "True"), ("example/absent", "False")])
def test_config_is_downloaded_from_the_hub(tmp_path, name, found):
    (tmp_path / "run.sh").write_text(f"vllm serve {name}")
    program = (
        "from tqconf.recipes.deployed_model import find_model; from tqconf.recipes.recipe_files import read_launch;"
        f"print(find_model(read_launch({str(tmp_path / 'run.sh')!r}), None) is not None)"
    )
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0"}
        variables |= {"HF_HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
        printed = subprocess.check_output([sys.executable, "-c", program], env=os.environ | variables, text=True)
        hub.shutdown()

    assert printed.strip() == found


def test_config_that_contradicts_the_models_own_is_refused(tmp_path, folder):
    (tmp_path / "other.json").write_text(json.dumps(CONFIG | {"head_dim": 64}))

    with pytest.raises(BadInput, match="differs from it"):
        model_of(tmp_path, f"vllm serve {folder}", tmp_path / "other.json")
