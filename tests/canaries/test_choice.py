"""Which canary a recipe is served, and with which of its files."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support import load_recipe
from tqconf.canaries import CANARIES, Canary, gemma4
from tqconf.servers.engines import llama, vllm
from tqconf.spec.models import model_config
from tqconf.text.bad_input import BadInput

HYBRID, DENSE, GEMMA = CANARIES["hybrid"], CANARIES["dense"], CANARIES["gemma4"]


@pytest.fixture
def on_canary(tmp_path):
    def load(text):
        (tmp_path / "recipe").write_text(text)
        return load_recipe(str(tmp_path / "recipe"), on_canary=True)

    return load


def folder_of(name, tmp_path):
    (tmp_path / "written").mkdir()
    (tmp_path / "written" / "tokenizer.json").write_text(f'{{"<{name}>": 5}}')
    return tmp_path / "written"


@pytest.mark.parametrize(
    ("flags", "canary", "speculation", "files"),
    [
        ("-m hybrid-canary", HYBRID, None, ["canary"]),
        ("-m hybrid-canary --spec-type draft-mtp", HYBRID, "mtp", ["canary-mtp"]),
        ("-m a.gguf", DENSE, None, ["canary"]),
        ("-m a.gguf -md b.gguf", DENSE, "draft_model", ["canary", "drafter"]),
        ("-m a.gguf --spec-type draft-mtp", HYBRID, "mtp", ["canary-mtp"]),
        ("-m a.gguf --spec-type ngram-mod,draft-mtp", HYBRID, "mtp+ngram", ["canary-mtp"]),
        ("-m a.gguf --spec-type draft-mtp --spec-type ngram-mod", HYBRID, "mtp+ngram", ["canary-mtp"]),
        ("-m a.gguf --spec-type nextn -md a.gguf", HYBRID, "mtp", ["canary-mtp", "canary-mtp"]),
        ("-m Qwen3.6-35B-A3B.gguf -md b.gguf", HYBRID, "draft_model", ["canary", "drafter"]),
        ("-hf unsloth/Qwen3.5-9B-GGUF", HYBRID, None, ["canary"]),
        ("-m Qwen3.6-27B.gguf --spec-type mtp", Canary("hybrid", 24, 4), "mtp", ["canary-mtp"]),
        ("-m Qwen3-8B.gguf --spec-type ngram-simple", Canary("dense", 32, 8), "ngram", ["canary"]),
        ("-m a.gguf --spec-type draft-dflash -md b.gguf", HYBRID, "dflash", ["canary", "dflash"]),
        ("-m a.gguf --spec-type dflash -md b.gguf", HYBRID, "dflash", ["canary", "dflash-draft"]),
        ("-m hybrid-canary --spec-dflash-default", HYBRID, "dflash", ["canary", "dflash-draft"]),
        ("-m a.gguf --spec-type mtp --mtp-head b.gguf", GEMMA, "mtp", ["canary", "gemma4-assistant"]),
        ("-hf unsloth/gemma-4-E2B-GGUF --spec-type draft-mtp", GEMMA, "mtp", ["canary", "gemma4-assistant"]),
        ("-m gemma-4-31B.gguf", Canary("gemma4", 32, 4), None, ["canary"]),
        ("-m gemma-4-E2B.gguf", GEMMA, None, ["canary"]),
        ("-m Nemotron-3-Nano-30B.gguf", CANARIES["nemotron-h"], None, ["canary"]),
        ("-m Llama-3.1-Nemotron-Nano-8B-v1.gguf", DENSE, None, ["canary"]),
    ],
)
def test_llama_server_gets_the_canary_that_suits_it(on_canary, monkeypatch, flags, canary, speculation, files):
    monkeypatch.setattr(llama, "cached_canary", lambda canary, gguf: Path("/canary"))

    recipe = on_canary(f"wrapper llama-server {flags}")

    words = recipe.engine.command(recipe, "127.0.0.1", 1, None).words
    assert (recipe.canary, recipe.settings.speculation) == (canary, speculation)
    assert [word for word in words if "gguf" in word.lower()] == [f"/canary/{name}.gguf" for name in files]
    assert "speculation" not in recipe.untested


@pytest.mark.parametrize(
    ("flags", "canary"),
    [
        ("-m dense-canary --spec-type draft-mtp", DENSE),
        ("-m gemma-4-31B.gguf --spec-type dflash -md b.gguf", Canary("gemma4", 32, 4)),
        ("-m nemotron-h-canary --spec-type mtp", CANARIES["nemotron-h"]),
    ],
)
def test_drafter_that_the_canary_lacks_is_listed_as_untested(on_canary, flags, canary):
    recipe = on_canary(f"llama-server {flags}")

    assert (recipe.canary, recipe.settings.speculation, recipe.untested[-1]) == (canary, None, "speculation")


@pytest.mark.parametrize(
    ("words", "method", "canary", "drafter"),
    [
        ("google/gemma-4-31B-it", "mtp", Canary("gemma4", 32, 4), "/canary/drafter"),
        ("gemma4-canary", "mtp", GEMMA, "/canary/drafter"),
        ("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B", "mtp", CANARIES["nemotron-h"], "untested"),
        ("Qwen/Qwen3.6-27B", "dflash", Canary("hybrid", 24, 4), "/canary/drafter"),
        ("Qwen/Qwen3.6-27B -tp 4", "dflash", Canary("hybrid", 24, 4), "untested"),
        ("Qwen/Qwen3.6-27B", "mtp", Canary("hybrid", 24, 4), "its own head"),
        ("Qwen/Qwen3-8B", "dflash", Canary("dense", 32, 8), "untested"),
    ],
)
def test_vllm_gets_the_canary_and_the_drafter_that_suit_it(on_canary, monkeypatch, words, method, canary, drafter):
    monkeypatch.setattr(vllm, "cached_canary", lambda canary: Path("/canary"))
    given = {"method": method, "model": "someone/drafter", "quantization": "fp8", "num_speculative_tokens": 5}

    recipe = on_canary(f"vllm serve {words} --speculative-config '{json.dumps(given)}'")

    command = recipe.engine.command(recipe, "127.0.0.1", 1, None).words
    assert recipe.canary == canary
    if drafter == "untested":
        assert vllm.SPECULATION in recipe.untested
        assert vllm.SPECULATION not in command
    else:
        served = json.loads(command[command.index(vllm.SPECULATION) + 1])
        assert served.pop("model", "its own head") == drafter
        assert served == {"method": method, "num_speculative_tokens": 5}


@pytest.mark.parametrize(
    ("name", "folder"),
    [
        *((name, "dflash2") for name in ("z-lab/Qwen3.8-27B-DFlash2", "/models/dflash-2-w4a16/")),
        *((name, "drafter") for name in ("z-lab/Qwen3.6-27B-DFlash", "a/DFlash-27B", "a/DFlash-2B", "a/DFlash-2.5B")),
    ],
)
def test_drafter_that_is_named_dflash2_gets_the_canarys_own(on_canary, monkeypatch, name, folder):
    monkeypatch.setattr(vllm, "cached_canary", lambda canary: Path("/canary"))

    recipe = on_canary(f"vllm serve Qwen/Qwen3.6-27B --spec-method dflash --spec-model {name} --spec-tokens 7")

    command = recipe.engine.command(recipe, "127.0.0.1", 1, None).words
    assert json.loads(command[command.index(vllm.SPECULATION) + 1])["model"] == f"/canary/{folder}"
    assert "the recipe's own draft model" in recipe.untested


@pytest.mark.parametrize("launch", ["vllm serve", "llama-server"])
@pytest.mark.parametrize(("kind", "geometry"), [("dense", "qwen3.6-27b"), ("hybrid", "qwen3-8b")])
def test_named_canary_outranks_a_geometry(on_canary, launch, kind, geometry):
    recipe = on_canary(f"launch: {launch}\nmodel: {kind}-canary\ngeometry: {geometry}")

    assert recipe.canary == CANARIES[kind]


@pytest.mark.parametrize(("command", "canary"), [("vllm serve {}", DENSE), ("llama-server -m {}/canary.gguf", HYBRID)])
@pytest.mark.parametrize("version", [1, 2, 3])
def test_canary_that_was_written_to_a_folder_is_kept(on_canary, tmp_path, command, canary, version):
    assert on_canary(command.format(folder_of(replace(canary, version=version).name, tmp_path))).canary == canary


def test_gemma_with_the_heads_of_an_earlier_release_keeps_them(on_canary, tmp_path):
    canary = on_canary(f"vllm serve {folder_of('gemma4-canary-4x2-v2', tmp_path)}").canary

    assert (canary, canary.kv_heads_of(256)) == (Canary("gemma4", 4, 2), 4)


@pytest.mark.parametrize("canary", [GEMMA, Canary.like("gemma-4")])
def test_gemma_has_the_real_models_proportion_of_kv_heads(canary):
    names = "num_key_value_heads", "num_global_key_value_heads"
    (sliding, full), (real_sliding, real_full) = (
        [config[name] for name in names] for config in (gemma4.configs(canary)["config"], model_config("gemma-4"))
    )

    assert sliding / full == real_sliding / real_full


@pytest.mark.parametrize(
    ("layers", "kept"), [("sliding_window", "sliding_window"), ("3 sliding_window", "sliding_window"), ("3 4", None)]
)
def test_canary_keeps_a_kind_of_layer_unquantized_but_no_layers_number(on_canary, layers, kept):
    flag = "--kv-cache-dtype-skip-layers"

    recipe = on_canary(f"vllm serve google/gemma-4-31B-it {flag} {layers}")

    assert (recipe.flags.value(flag), flag in recipe.untested) == (kept, layers != kept)


@pytest.mark.parametrize("launch", ["vllm serve", "llama-server -m"])
@pytest.mark.parametrize("model", ["gemma-canary", "hybrid_canary", "hybrid-canary.gguf", "/gone/canary.gguf", "{}"])
def test_canary_that_cannot_be_written_is_refused(on_canary, tmp_path, launch, model):
    later_version = folder_of("hybrid-canary-8x2-v4", tmp_path)

    with pytest.raises(BadInput, match="no other takes its place"):
        on_canary(f"{launch} {model.format(later_version)}")


def test_no_engine_can_replace_a_named_canary(on_canary):
    with pytest.raises(BadInput, match="cannot take its place"):
        on_canary("llama-server -m hybrid-canary").with_canary(DENSE, bound_to_model="--lora")
