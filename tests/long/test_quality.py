"""Quality on SmolLM2-135M-Instruct in a real llama-server, against llama-perplexity; and vLLM's side of the API."""

import math
import re
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests import llama
from tests.support import ROOT, Ran, load_recipe, unavailable, vllm_python
from tqconf.canaries.tasks import copy_task
from tqconf.canaries.vocabulary import name_of
from tqconf.deploy.measuring import Bench
from tqconf.e2e.built_in import canary_server
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.paths import FIXTURES
from tqconf.quality.passages import Passage, load_text
from tqconf.quality.reading import _read_passage, _tokenize
from tqconf.servers.ports import reserve_port
from tqconf.servers.process import Command, ServerProcess
from tqconf.servers.remote import RemoteServers, connect, probe

pytestmark = pytest.mark.servers
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASE = "suites/e2e/test_active.py"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The model, and one with outliers in its keys that computes the same. In F32, which adds no noise."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file, save_file

    try:
        *files, weights_file = [
            Path(hf_hub_download(MODEL, f)) for f in ("config.json", "tokenizer.json", "model.safetensors")
        ]
    except OSError as error:
        unavailable(f"cannot download {MODEL}: {error}")
    folder = tmp_path_factory.mktemp("models")
    for name, factor in {"plain": 1, "outliers": 12}.items():
        weights = {name: x.float() for name, x in load_file(weights_file).items()}
        for key, x in weights.items():
            if "k_proj" in key or "q_proj" in key:  # the pair of channels that RoPE turns least
                x.view(-1, 2, 32, x.shape[1])[:, :, -1] *= factor if "k_proj" in key else 1 / factor
        save_file(weights, folder / "weights")
        llama.convert(*files, folder / "weights", folder / "half")
        program("llama-quantize", folder / "half", folder / f"{name}.gguf", "F32")
    yield folder
    for file in folder.iterdir():
        file.unlink()


def program(name, *words):
    done = subprocess.run([llama.llama_server().with_name(name), *words], check=True, capture_output=True, text=True)
    return done.stdout + done.stderr


def perplexity(models, model, *flags):
    usual = ["-t", "1", "-c", "512", "-b", "512", "-fa", "on"]
    text = ["-f", FIXTURES / "quality-text.txt", "--kl-divergence-base", models / "logits"]
    return program("llama-perplexity", "-m", models / f"{model}.gguf", *usual, *text, *flags)


@pytest.fixture(scope="module")
def unquantized_logits(models):
    perplexity(models, "plain")


@pytest.mark.usefixtures("unquantized_logits")
@pytest.mark.parametrize(
    ("model", "keys", "status"), [("plain", "q8_0", 0), ("plain", "q4_0", 0), ("outliers", "q4_0", 1)]
)
def test_divergence_is_llama_perplexitys_and_only_a_loss_of_18_percent_fails(models, tmp_path, model, keys, status):
    theirs = perplexity(models, model, "-ctk", keys, "-ctv", "q4_0", "--kl-divergence")
    recipe = llama.recipe(tmp_path, f"-ctk {keys} -ctv q4_0 -fa on -c 512 -np 1", models / f"{model}.gguf")

    ran = Ran(tmp_path, f"--tq-recipe={recipe}", CASE, "--junitxml=junit.xml")

    result = ran.report["results"][-1]
    kl, same_top = map(
        float, re.match(r"KL divergence (\S+) nats, same top token at (\S+)%", result["facts"]["quality"]).groups()
    )
    print(
        result["facts"]["quality"],
        *re.findall(r"(?:Mean +KLD|Same top p|Mean PPL\(Q\)/PPL\(base\) *):.*", theirs),
        sep="\n",
    )
    assert kl == pytest.approx(float(re.search(r"Mean +KLD: +(\S+)", theirs)[1]), rel=0.25)
    assert same_top == pytest.approx(float(re.search(r"Same top p: +(\S+)", theirs)[1]), abs=5)
    assert (ran.status, result["fault"]) == (status, "cache-type-costs-quality" if status else None), ran.output
    assert len(list((ran.folder / "logs").iterdir())) == 2, "the server and its control boot once each"
    pages = [ran.output, ran.markdown, (ran.folder / "report.html").read_text(), (tmp_path / "junit.xml").read_text()]
    assert all(result["facts"]["quality"] in page and "0 is no change" in page for page in pages)


def test_running_server_that_drafts_is_held_to_the_users_limit_on_the_users_text(models, tmp_path):
    (tmp_path / "floors.toml").write_text("[quality]\nperplexity_loss = 0.01\n")
    (tmp_path / "mine.txt").write_text((ROOT / "CONTRIBUTING.md").read_text()[:4000] + " 서울은 한국의 수도입니다." * 4)
    with (
        llama.running(models / "plain.gguf", f"{llama.QUANTIZED} {llama.NGRAM} -c 1024", tmp_path) as url,
        llama.running(models / "plain.gguf", "-c 768", tmp_path) as control,
    ):
        options = [f"--tq-server={url}", f"--tq-control={control}", "--tq-text=mine.txt", "--tq-floors=floors.toml"]
        ran = Ran(tmp_path, *options, CASE)

    print(ran.output)
    assert [(r["outcome"], r["symptom"]) for r in ran.report["results"]] == [
        ("passed", None),
        ("failed", "quality-loss"),
    ], ran.output
    assert all(words in ran.output for words in ("limit +1.0%", "quality after 384 tokens", "--tq-text=mine.txt"))


def test_cache_types_are_measured_in_turn_beside_one_control(models, tmp_path):
    recipe = load_recipe(str(llama.recipe(tmp_path, f"{llama.QUANTIZED} -c 1024 -np 1", models / "outliers.gguf")))
    variants = [
        recipe.engine.control(recipe),
        recipe,
        recipe.with_flags("-ctk", "q8_0"),
        recipe.with_flags("-ctk", "no_such_type"),
    ]

    context, costs = Bench(None, load_text(None), 0.1).measure(variants, tmp_path / "logs")

    print(*costs, sep="\n")
    plain, coarse, fine, unknown = costs
    assert (context, [cost.is_unusable for cost in costs]) == (1024, [False, True, False, True])
    assert coarse.kl > fine.kl > plain.kl == 0
    assert "no_such_type" in unknown.remark
    assert all(cost.shallow_speed > 0 and cost.deep_speed > 0 for cost in (fine, plain))
    assert len(list((tmp_path / "logs").iterdir())) == 4


@contextmanager
def symbolic_vllm(version, recipe, folder):
    port = reserve_port()
    _, *words = recipe.engine.command(recipe, "127.0.0.1", port, None).words
    variables = {"PYTHONPATH": str(ROOT), "VLLM_NO_USAGE_STATS": "1"}
    process = ServerProcess(Command([vllm_python(version), *words], variables), folder / "vllm.log")
    try:
        while not connect(url := f"http://127.0.0.1:{port}", 60).healthy():
            assert process.alive, process.root_cause()
            time.sleep(0.5)
        yield url
    finally:
        process.stop()


@pytest.mark.parametrize(("version", "kind", "speculation"), [("0.35.0", "dense", None), ("0.36.0", "hybrid", "mtp")])
def test_vllm_reads_a_text_and_gives_the_odds_of_both_steps(tmp_path, version, kind, speculation):
    """The canary knows the next token of its own answer, which shows that each step is at the right place."""
    task = copy_task(40, 24, 0)
    passage = Passage((*task.prompt, *task.answer), len(task.prompt))
    astray = Passage((*task.prompt, task.answer[9]), len(task.prompt))
    recipe = canary_server(kind, "4bit_nc", 2048, speculation).without_a_gpu(120).recipe
    with symbolic_vllm(version, recipe, tmp_path) as url:
        served = ServerUnderTest(RemoteServers(60), probe(url, None, 60, may_crash=False))
        client = served.http_client()
        offered = served.spec.engine.fields_offered(client.transport)
        if kind == "dense":  # transformers gives the hybrid Qwen's own tokenizer class, which cannot spell its words
            assert _tokenize(client, " ".join(map(name_of, task.answer)), False) == list(task.answer)
        stops, (forced,) = _read_passage(client, passage, offered), _read_passage(client, astray, offered).values()

    def likeliest(odds):
        return max(odds, key=odds.get)

    assert "allowed_token_ids" in offered
    assert {at: (likeliest(stop.prefill), likeliest(stop.decode)) for at, stop in stops.items()} == {
        at: passage.tokens[at : at + 2] for at in passage.stops
    }
    assert all(
        len(stop.decode) == 20 and 0.9 < sum(map(math.exp, stop.decode.values())) < 1.01 for stop in stops.values()
    )
    assert (likeliest(forced.prefill), likeliest(forced.decode)) == (task.answer[0], task.answer[10])
