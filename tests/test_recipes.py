"""Recipes and floors as people save them, and the commands that they come to."""

import codecs
from dataclasses import replace

import pytest

from tqconf.canaries import Canary
from tqconf.cards import GIB, Card
from tqconf.cli.doctor import check_torch
from tqconf.floors import Floors, SpeedFloor, record_floors
from tqconf.outcomes import BadInput
from tqconf.recipes.loading import SHIPPED, load_recipe
from tqconf.recipes.mistakes import mistakes
from tqconf.recipes.reach import ruled_out
from tqconf.recipes.variants import applied, smallest_failing, steps_of, worth_trying
from tqconf.serving.launching import Launcher

CARD = Card(1, "GPU-b", "NVIDIA GeForce RTX 5090 Laptop GPU", 120, "580.65", 24 * GIB, 24 * GIB, unified=False)
PASTED = """\
#!/bin/sh
export OMP_NUM_THREADS=1  # a comment
$ MODEL=Lorbus/Qwen3.6-27B-int4 vllm serve $MODEL \\\x20
  --kv_cache_dtype=turboquant_k8v4 --port 8000 --max-model-len 32K \\
  # --enforce-eager \\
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
    assert (recipe.cache, recipe.speculation, recipe.drafts, recipe.context) == ("k8v4", "mtp", 2, 32768)
    assert (recipe.graphs, recipe.value("--port")) == ("FULL_AND_PIECEWISE", None)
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
        ("vllm serve $(cat model)", "cannot run other commands"),
        ("vllm serve $NOT_SET_ANYWHERE", "is not set"),
        ("vllm serve --a", "names no model"),
        ("echo hello", "no `vllm serve`"),
        ("", "is empty"),
        (b"\xff\x00\xfe" * 9, "not UTF-8"),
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
    assert (canary.cache, canary.speculation, canary.context) == (real.cache, real.speculation, real.context)
    assert {"--gpu-memory-utilization", "--reasoning-parser"} <= set(canary.untested)
    assert not set(canary.untested) & set(canary.words)


def test_container_is_named_reaches_the_canary_and_is_removed(tmp_path, monkeypatch):
    (tmp_path / "docker").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    text = "A=1 docker run -d --name mine --gpus all image --model dense-canary --kv-cache-dtype turboquant_k8v4"

    command = Launcher(CARD).command(load(tmp_path, text), 1234)

    words, name = command.words, command.cleanup[-1]
    folder = words[words.index("--model") + 1]
    ours = ["--name", name, "--network", "host", "--env", "A", "--volume", f"{folder}:{folder}:ro"]
    assert words[: words.index("--model")] == ["docker", "run", *ours, "--gpus", "all", "image"]
    assert (command.cleanup[:3], words[-4:]) == (["docker", "rm", "--force"], ["--host", "127.0.0.1", "--port", "1234"])


def test_unified_memory_boots_one_at_a_time_and_is_watched(tmp_path):
    launcher = Launcher(replace(CARD, unified=True))

    assert not launcher.boots_side_by_side
    assert launcher.command(load(tmp_path, "model: x\nlaunch: sh serve"), 1).spare_bytes == 4 * GIB


def test_what_a_recipe_cannot_reach():
    out = {"batching", "unchunked-prefill", "8-bit-keys", "bfloat16", "skipped-layers", "scoring-options"}

    assert set(ruled_out(load_recipe("sm120-qwen3.6-27b-4bit_nc-mtp"))) == out | {"unusual-head-size"}


def test_search_finds_two_faults_that_hide_each_other():
    recipe, right = load_recipe("sm120-qwen3.6-27b-4bit_nc-mtp", on_canary=True), {}
    steps = steps_of(recipe)
    for size in range(5):
        for variant in worth_trying(steps, size, right):
            r = applied(recipe, variant)
            safe = not r.graphs.startswith("FULL") and r.switched_off("async-scheduling")
            right[variant] = safe or not (r.cache and r.speculation)

    assert len(right) == 12
    assert smallest_failing(steps, right) == [["TurboQuant", "speculation", s] for s in ("async scheduling", "graphs")]


@pytest.mark.parametrize(
    ("flags", "found"),
    [
        ("--kv-cache-dtype turboquant_4bit", "is no preset"),
        ("--kv-cache-dtype turboquant_k8v4 --enable-prefix-caching", "a block has about 2087 tokens"),
        ("--kv-cache-dtype turboquant_k8v4 -tp 2", "needs 2 GPUs"),
        ("--kv-cache-dtype turboquant_k8v4 --gpu-memory-utilization 97", "between 0 and 1"),
        ("", "does not ask for a quantized cache"),
        ("--kv-cache-dtype turboquant_k8v4", None),
    ],
)
def test_mistakes_are_seen_before_a_boot(tmp_path, flags, found):
    recipe = replace(load(tmp_path, f"vllm serve Qwen/Qwen3.6-27B {flags}"), launch=())

    assert [found in text for _, text in mistakes(recipe, [CARD])] == ([True] if found else [])


@pytest.mark.parametrize(
    ("arch", "driver", "cuda", "built_for", "levels"),
    [
        (86, "580.1", "13.0", "sm_80 sm_90", ["ok"]),
        (121, "570.1", "13.0", "sm_120", ["ok", "problem"]),
        (120, "580.1", "12.6", "sm_86 sm_90", ["problem"]),
        (120, "580.1", "12.6", "sm_90 compute_90", ["warning"]),
        (120, "580.1", None, "", ["problem"]),
    ],
)
def test_torch_has_to_fit_the_card_and_the_driver(arch, driver, cuda, built_for, levels):
    assert [
        level for level, _ in check_torch(replace(CARD, arch=arch, driver=driver), cuda, built_for.split())
    ] == levels


OWN_FLOORS = """\
# the runner in the corner
[Ratios.SM120]
Over_Control = 0.8

[[Speeds]]
Card = "rtx 5090 laptop"
recipe = "Mine"
workload = "shallow x1"
Tokens_Per_Second = 50  # after the new fan
"""


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_own_floors_come_first_and_keep_their_comments(tmp_path, save):
    (path := tmp_path / "floors.toml").write_bytes(save(OWN_FLOORS))
    new = [
        SpeedFloor(card=CARD.name, recipe="mine", workload=f"shallow x{n}", tokens_per_second=60 * n) for n in (1, 2)
    ]

    record_floors(path, new)

    floors = Floors.load(path, 120)
    assert (floors.ratio("over_control"), floors.ratio("decode_over_copy")) == (0.8, 0.005)
    assert [floors.speed(CARD.name, "mine", floor.workload).tokens_per_second for floor in new] == [60, 120]
    assert floors.speed(CARD.name, "sm120-qwen3.6-27b-4bit_nc-mtp", "shallow x1").tokens_per_second == 23
    assert floors.speed("NVIDIA GeForce RTX 5090", "sm120-qwen3.6-27b-4bit_nc-mtp", "shallow x1") is None
    assert path.read_text().count("#") == 2


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("recipe =", "recipes =", "did you mean recipe"),
        ("SM120", "sm12", "unknown key"),
        ("50 ", "-1 ", "greater than 0"),
    ],
)
def test_bad_floors_get_one_line(tmp_path, old, new, cause):
    (path := tmp_path / "floors.toml").write_text(OWN_FLOORS.replace(old, new))

    with pytest.raises(BadInput, match=cause):
        Floors.load(path, 120)
