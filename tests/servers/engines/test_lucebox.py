"""Lucebox's command, its canary's files, and what is read from its answers."""

from types import SimpleNamespace

import jinja2
import numpy as np
import pytest

from tests.support import load_recipe
from tqconf.canaries import CANARIES, lucebox, tokenizer
from tqconf.canaries.dflash import MASK
from tqconf.canaries.hybrid_layers import HIDDEN, ONE
from tqconf.canaries.vocabulary import BARRED, BIAS, FIRST, LAST, POISON, WORDS, text_of, tokens_in
from tqconf.servers.api import ServerInfo
from tqconf.servers.client import Client
from tqconf.servers.engines import lucebox as engine
from tqconf.servers.launcher import Launcher
from tqconf.text.bad_input import BadInput


def recipe_of(folder, arguments, **options):
    (folder / "dflash_server").touch(0o755)
    (folder / "run.sh").write_text(f"./dflash_server {arguments}")
    return load_recipe(str(folder / "run.sh"), **options)


def test_model_comes_first_and_it_listens_on_loopback(tmp_path):
    recipe = recipe_of(tmp_path, "m.gguf --draft d.gguf --host 0.0.0.0 --cache-type-k tq3_0")

    words = Launcher(None).command(recipe, 1234).words

    assert " ".join(words[1:]) == "m.gguf --draft d.gguf --cache-type-k tq3_0 --host 127.0.0.1 --port 1234"


def test_canary_brings_its_drafter_and_its_template(tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "cached_for_lucebox", lambda canary: tmp_path)
    recipe = recipe_of(tmp_path, "m.gguf --draft d.gguf --chat-template-file t --kv-cache-dir kept", on_canary=True)

    words = " ".join(Launcher(None).command(recipe, 1234).words[1:-4]).replace(f"{tmp_path}/", "")

    assert words == "lucebox.gguf --chat-template-file lucebox.jinja --draft lucebox-dflash.gguf --max-ctx 4096"
    assert "--kv-cache-dir" in recipe.untested


def test_no_canary_stands_for_another_family(tmp_path):
    with pytest.raises(BadInput, match="only the hybrid"):
        recipe_of(tmp_path, "gemma-4-31b.gguf", on_canary=True)


def test_template_and_vocabulary_agree_on_tokens_in_brackets():
    tokens = [WORDS[0], POISON, FIRST, WORDS[1], LAST]
    entries = lucebox.entries(tokenizer.entries(CANARIES["hybrid"]))

    text = jinja2.Template(lucebox.template()).render(messages=[{"content": text_of(*tokens)}])

    assert text == "".join(entries[token] for token in tokens).replace("Ġ", " ")
    assert "<" not in text
    assert tokens_in(text) == tokens


def test_added_tokens_are_masks_that_cannot_be_said(monkeypatch):
    monkeypatch.setattr(lucebox, "VOCABULARY", 6)
    names = "model.language_model.embed_tokens.weight", "lm_head.weight"
    table = np.arange(4 * HIDDEN, dtype=np.float16).reshape(4, HIDDEN)

    embedding, head = lucebox.target(dict.fromkeys([*names, "mtp.fc.weight"], table)).values()

    assert np.array_equal(embedding, table[[0, 1, 2, 3, MASK, MASK]])
    assert np.array_equal(head[:4], table)
    assert list(head[4:].sum(1) * BIAS) == list(head[4:, ONE] * BIAS) == [BARRED, BARRED]


def test_drafter_needs_only_the_first_state():
    generator = np.random.default_rng(0)
    projection, state = generator.random((HIDDEN, 2 * HIDDEN)), generator.random(HIDDEN)

    _, weights = lucebox.drafter({}, {"fc.weight": projection})

    assert np.allclose(weights["fc.weight"] @ np.r_[state, np.zeros(4 * HIDDEN)], projection @ np.r_[state, state])


@pytest.mark.parametrize(("usage", "share"), [({"accept_rate": 1 / 16}, 0), ({"accept_rate": 0.25}, 0.2), ({}, None)])
def test_first_token_of_a_block_is_no_accepted_draft(usage, share):
    assert engine.Lucebox().accepted_share({"usage": usage}) == share


def test_tokens_go_as_text_and_without_null_fields():
    bodies = []
    transport = SimpleNamespace(events=lambda path, body, *_: bodies.append(body) or [])
    client = Client(transport, [engine.Lucebox()], chat_only=True)
    client.known_info = ServerInfo("dflash")

    client.generate(WORDS[:2], 1, seed=None)

    assert bodies[0]["messages"] == [{"role": "user", "content": text_of(*WORDS[:2])}]
    assert "seed" not in bodies[0]
