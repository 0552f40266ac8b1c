"""Recipes as people save them, and the commands that they come to."""

import codecs
from dataclasses import replace

import pytest

from tests.support import load_recipe
from tqconf.canaries import Canary
from tqconf.machine.gpus import GIB, Gpu
from tqconf.recipes.recipe_files import SHIPPED
from tqconf.recipes.variants import applied, search, smallest_failing, workarounds_of
from tqconf.servers.api import Settings
from tqconf.servers.engines.vllm_flags import graph_mode
from tqconf.servers.launcher import Launcher
from tqconf.text.bad_input import BadInput

GPU = Gpu(1, "GPU-b", "NVIDIA GeForce RTX 5090 Laptop GPU", 120, "580.65", 24 * GIB, 24 * GIB, unified=False)
PASTED = """\
export OMP_NUM_THREADS=1  # a comment
$ MODEL=Lorbus/Qwen3.6-27B-int4
$ vllm serve $MODEL \\\x20
  --kv_cache_dtype=turboquant_k8v4 --port 8000 --max-model-len 32K \\
  --quantization auto_round -sc '{"method": "qwen3_next_mtp",
    "num_speculative_tokens": 2}' 2>&1 | tee log
"""
YAML = """\
Schema: 1
MODEL: Lorbus/Qwen3.6-27B-int4
Environment: {OMP_NUM_THREADS: 1, MODEL: Lorbus/Qwen3.6-27B-int4}
flags:
  - --kv-cache-dtype turboquant_k8v4
  - --max-model-len=32K
  - --quantization auto_round
  - --speculative-config
  - '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}'
"""
SAVES = {
    "plain": str.encode,
    "bom-crlf": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
}


def load(folder, text, **options):
    (folder / "mine").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_recipe(str(folder / "mine"), **options)


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
@pytest.mark.parametrize("text", [PASTED, YAML], ids=["pasted", "yaml"])
def test_both_forms_give_one_recipe(tmp_path, text, save):
    recipe = load(tmp_path, save(text))

    assert (recipe.model, recipe.geometry) == ("Lorbus/Qwen3.6-27B-int4", "qwen3.6-27b")
    assert recipe.settings == Settings("k8v4", "mtp", drafts=2, context=32768, chunk=2048, policy="fcfs")
    assert (graph_mode(recipe), recipe.flags.value("--port")) == ("FULL_AND_PIECEWISE", None)
    assert dict(recipe.environment)["OMP_NUM_THREADS"] == "1"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("model: x\nflgs: --a", "unknown key 'flgs'; did you mean flags"),
        ("schema: 2\nmodel: x", "schema '2'"),
        ("flags: --a", "model: Field required"),
        ("model: x\ngeometry: llama", "geometry is one of"),
        ("model: [x", "not valid YAML"),
        ("vllm serve x -sc '{\"method\": }'", "not valid JSON"),
        ("vllm serve x --a 'b", "no closing quotation"),
        ("vllm serve --a", "names no model"),
        ("echo hello", "no `vllm serve`"),
        ("", "is empty"),
        (b"\xff\x00\xfe" * 9, "not a text file"),
        pytest.param("#" * (2**20 + 1), "limit of 1 MiB", id="large"),
    ],
)
def test_bad_recipe_gets_one_line(tmp_path, text, cause):
    with pytest.raises(BadInput, match=cause) as caught:
        load(tmp_path, text)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("name", [path.stem for path in sorted(SHIPPED.glob("sm*"))])
def test_shipped_recipe_runs_on_a_canary_with_its_models_heads(name):
    real, canary = load_recipe(name), load_recipe(name, on_canary=True)

    assert canary.model == (Canary("hybrid", 32, 2) if "122b" in name else Canary("hybrid", 24, 4))
    assert canary.settings == real.settings
    assert {"--gpu-memory-utilization", "--reasoning-parser"} <= set(canary.untested)
    assert not set(canary.untested) & set(canary.flags.words)


def test_vllm_keeps_the_counters_that_cases_read(tmp_path):
    recipe = load(tmp_path, "sh serve x --disable-log-stats --enforce-eager")

    assert Launcher(None).command(recipe, 1).words[:5] == ["sh", "serve", "x", "--enforce-eager", "--host"]


def test_unified_memory_boots_one_at_a_time_and_is_watched(tmp_path):
    launcher = Launcher(replace(GPU, unified=True))

    assert not launcher.boots_side_by_side
    assert launcher.command(load(tmp_path, "model: x\nlaunch: sh serve"), 1).spare_bytes == 4 * GIB


def test_what_a_recipe_cannot_reach():
    out = {"batching", "unchunked-prefill", "8-bit-keys", "bfloat16", "skipped-layers", "scoring-options"}

    recipe = load_recipe("sm120-qwen3.6-27b-4bit_nc-mtp")

    assert {name for name, met in recipe.engine.conditions(recipe).items() if not met} == out | {"unusual-head-size"}


def test_search_finds_two_faults_that_hide_each_other():
    recipe = load_recipe("sm120-qwen3.6-27b-4bit_nc-mtp", on_canary=True)
    workarounds = workarounds_of(recipe)

    def is_right(variant):
        r = applied(recipe, variant)
        safe = not graph_mode(r).startswith("FULL") and "--no-async-scheduling" in r.flags
        return safe or not (r.settings.cache and r.settings.speculation)

    *_, right = search(workarounds, lambda variants: {variant: is_right(variant) for variant in variants})

    assert [[workaround.setting for workaround in variant] for variant in right if right[variant]] == [
        ["TurboQuant"],
        ["speculation"],
        ["graphs", "async scheduling"],
    ]
    assert smallest_failing(workarounds, right) == [
        ["TurboQuant", "speculation", s] for s in ("graphs", "async scheduling")
    ]
