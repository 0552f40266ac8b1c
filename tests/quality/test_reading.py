import math
import zlib
from types import SimpleNamespace

import pytest

from tests.support import Ran
from tqconf.e2e.logits import NoLogprobs
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.outcomes.errors import Inconclusive, Violation
from tqconf.quality.comparison import shared_context
from tqconf.quality.passages import load_text, passages_of
from tqconf.quality.reading import read
from tqconf.servers.api import ServerInfo
from tqconf.spec.floors import Floors, read_floors
from tqconf.spec.needs import Need
from tqconf.text.bad_input import BadInput

BOS = 1


def tokenize(text, special):
    return [BOS] * special + [2 + zlib.crc32(word.encode()) for word in text.split()]


@pytest.mark.parametrize(
    ("context", "depths"), [(300, {150}), (512, {256}), (2048, {256, 512, 1024}), (262144, {256, 1448, 8192})]
)
def test_passages_fit_the_context_and_are_different_parts_of_the_text(context, depths):
    text = " ".join(map(str, range(1800)))

    passages = passages_of(text, tokenize, context)

    read_tokens = [token for one in passages for token in one.tokens[one.depth :]]
    assert {one.depth for one in passages} == depths
    assert all(one.tokens[0] == BOS and one.stops[-1] + 2 < context for one in passages)
    assert len(read_tokens) == len(set(read_tokens) & set(tokenize(text, False))) > 1400


def test_long_text_is_its_own_past():
    text = " ".join(map(str, range(20_000)))

    passages = passages_of(text, tokenize, 16384)

    assert len(passages) == 12
    assert {token for one in passages for token in one.tokens} <= set(tokenize(text, True))


def server(odds, *, says=None, is_control=False, has_tokenize=True):
    def answer(body, prompt):
        tokens = [f"token_id:{says or token}" for token in body["logit_bias"]] * 2
        top = {f"token_id:{token}": value for token, value in enumerate(odds)}
        return [{"choices": [{"logprobs": {"tokens": tokens, "top_logprobs": [top, top]}}]}]

    def tokens(path, body):
        return {"tokens": tokenize(body["prompt"], body["add_special"])} if has_tokenize else {}

    transport = SimpleNamespace(optional_json=tokens, is_control=is_control)
    client = SimpleNamespace(info=lambda: SimpleNamespace(model="m"), transport=transport, events_of=answer)
    client.detokenize = str
    return SimpleNamespace(http_client=lambda: client, spec=SimpleNamespace(is_control=False, engine=None))


@pytest.mark.parametrize(
    ("served", "error", "cause"),
    [
        (server([0, -9999, -9999]), Inconclusive, "--logprobs-mode"),
        (server([12.5, 9.0]), Inconclusive, "--logprobs-mode"),
        (server([]), NoLogprobs, "no log-probabilities"),
        (server([-1, -2], says=7), NoLogprobs, "cannot be made to say a token"),
        (server([-1, -2], has_tokenize=False), NoLogprobs, "/tokenize"),
        (server([None, -2]), Violation, "not numbers"),
        (server([math.nan, -2], is_control=True), Inconclusive, "not numbers"),
    ],
)
def test_answers_that_show_nothing_are_not_taken_for_odds(served, error, cause):
    with pytest.raises(error, match=cause):
        read(served, load_text(None), 2048)


@pytest.mark.parametrize(
    ("meets", "caches", "context"),
    [({Need.MAY_CRASH}, True, 16384), ({Need.MAY_CRASH}, False, 4096), (set(), True, 1024)],
)
def test_long_prompts_are_sent_only_where_they_are_allowed_and_cheap(meets, caches, context):
    source = SimpleNamespace(info=lambda spec: ServerInfo("m", 262144, caches_prefixes=caches))
    spec = SimpleNamespace(meets=meets, settings=SimpleNamespace(caches_prefixes=True))

    assert shared_context(ServerUnderTest(source, spec)) == context


def test_short_text_is_refused_before_any_server_is_asked(tmp_path):
    (tmp_path / "short.txt").write_text("Too short.")

    ran = Ran(tmp_path, "--tq-recipe=sm120-qwen3.6-27b-4bit_nc", "--tq-text=short.txt", "--collect-only")

    assert (ran.status, "short.txt is too short" in ran.output) == (2, True), ran.output


def test_floors_file_moves_the_limit_and_needs_nothing_else(tmp_path):
    (path := tmp_path / "floors.toml").write_text("[quality]\nperplexity_loss = 0.25\n")

    read_floors(path).check_applies(86, "RTX 3090", ["mine"])

    assert [Floors.of(own, 86).perplexity_loss for own in (None, read_floors(path))] == [0.1, 0.25]
    path.write_text("[quality]\nperplexity_loss = 25\n")
    with pytest.raises(BadInput, match="for 15%"):
        read_floors(path)
