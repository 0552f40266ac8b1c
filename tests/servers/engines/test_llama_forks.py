"""What forks of llama.cpp do differently, shown on upstream's server."""

import pytest

from tests import llama
from tests.faulty_proxy import forget_drafts_on_a_cache_hit, proxy
from tests.support import Ran, load_recipe
from tqconf.canaries import CANARIES
from tqconf.canaries.files import GGUF, cached_canary
from tqconf.recipes.recipe_files import SHIPPED
from tqconf.servers.engines.base import Recipe
from tqconf.servers.engines.llama import LlamaServer, respelled
from tqconf.servers.flags import Flags
from tqconf.spec.floors import Floors

OLD_HELP = """\
--draft, --draft-n, --draft-max N       tokens to draft
--spec-type [none|ngram-simple|dflash]  the kind
--spec-ngram-size-n N                   the n-gram's length
"""
NEW_HELP = """\
--draft, --draft-n, --draft-max N       the argument has been removed. use --spec-draft-n-max
--spec-draft-n-max N                    tokens to draft
--spec-type none,draft-simple,draft-dflash,ngram-simple
                                        the kinds
--spec-ngram-simple-size-n N            the n-gram's length
"""
FORKS = [path.stem for path in sorted(SHIPPED.iterdir()) if not path.stem.startswith("sm")]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("--draft-max 4 --spec-type dflash --unheard-of", "--spec-draft-n-max 4 --spec-type draft-dflash --unheard-of"),
        ("--spec-ngram-size-n 3 --spec-type ngram-simple", "--spec-ngram-simple-size-n 3 --spec-type ngram-simple"),
        ("--model-draft x", "--model-draft x --spec-type draft-simple"),
    ],
)
def test_flags_are_respelled_both_ways(old, new):
    def words(flags, help_text):
        return " ".join(
            respelled(Recipe("r", LlamaServer(), "m", Flags.parse(flags.split(), {})), help_text).flags.words
        )

    assert (words(old, NEW_HELP), words(new, OLD_HELP)) == (new, old)
    assert words(old, "") == old


def test_block_size_becomes_a_number_of_drafts_only_where_the_build_lacks_it():
    recipe = Recipe("r", LlamaServer(), "m", Flags.parse(["--draft-block-size", "3", "--draft-max", "8"], {}))

    assert list(respelled(recipe, NEW_HELP).flags.words) == ["--spec-draft-n-max", "2"]
    assert respelled(recipe, f"{OLD_HELP}--draft-block-size N    the block\n") == recipe


@pytest.mark.parametrize("name", FORKS)
def test_shipped_recipe_has_a_floor_and_a_plain_control(name):
    recipe = load_recipe(name)

    assert Floors.of(None, 120).speed("NVIDIA GeForce RTX 5090 Laptop GPU", name, "shallow x1")
    assert recipe.settings.cache
    assert recipe.engine.control(recipe).settings.cache is None
    assert recipe.settings.speculation in ("mtp", "dflash")
    assert not [
        word for word in recipe.engine.without_speculation(recipe).flags.words if "draft" in word or "gguf" in word
    ]


def test_server_that_takes_another_cache_type_fails(tmp_path):
    (tmp_path / "llama-server").write_text(f'#!/bin/sh\nexec {llama.llama_server()} "$@" -ctk q8_0\n')
    (tmp_path / "llama-server").chmod(0o755)
    (tmp_path / "run.sh").write_text(f"./llama-server -m dense-canary -t 1 -c 100 {llama.QUANTIZED}")

    (result,) = Ran(tmp_path, "--tq-recipe=run.sh", "-k", "asked_for").report["results"]

    assert (result["symptom"], round(result["measured"] / 4)) == ("other-cache-type", (136 + 72) // 4)


def test_drafts_that_stop_on_a_cache_hit_fail(tmp_path):
    model = cached_canary(CANARIES["dense"], gguf=True) / GGUF
    with (
        llama.running(model, f"-c 256 {llama.NGRAM}", tmp_path) as url,
        proxy(url, change_event=forget_drafts_on_a_cache_hit) as faulty,
    ):
        (result,) = Ran(tmp_path, f"--tq-server={faulty}", "-k", "every_repeat").report["results"]

    assert result["fault"] == "drafts-stop-on-cache-hit"
