"""What each canary sees: faults are planted in its attention, and every step of an answer is judged in one pass."""

from dataclasses import replace
from functools import cache
from random import Random

import pytest
import torch
import transformers
from safetensors.numpy import load_file

from reference_kernels import oracle
from reference_kernels.formats import PRESETS, SlotFormat
from tests.traffic.histories import DENSE
from tqconf.canaries import CANARIES, Canary, dflash
from tqconf.canaries.chat import ChatFormat, render
from tqconf.canaries.files import DRAFTER_FOLDER, cached_canary
from tqconf.canaries.scripts import decoy_for, rivals_of
from tqconf.canaries.tasks import (
    BLOCK,
    TOKENS,
    Task,
    copy_task,
    edge_task,
    hop_task,
    longest_prompt,
    poison_prompt,
    short_task,
)
from tqconf.canaries.vocabulary import (
    DICE,
    FILLERS,
    LOGIT,
    MARK,
    MUTE,
    POISON,
    WORDS,
    canary_named_in,
    size_of,
    text_of,
    tokens_in,
)
from tqconf.traffic import agents, chat_styles

EVERY = pytest.mark.parametrize("canary", CANARIES.values(), ids=CANARIES)


def attend(module, query, key, value, mask, *, scaling, preset=None, visible=None, swapped=False, **_):
    keys, values = key[0].transpose(0, 1), value[0].transpose(0, 1)
    if preset and module.o_proj.weight.any():  # an idle layer is not worth the time
        fmt = SlotFormat.of(preset, keys.shape[-1])
        keys, values = (x.float() for x in oracle.decode(oracle.encode(keys, values, fmt), fmt))
    keys, values = (x.transpose(0, 1).flip([0] if swapped else [])[None] for x in (keys, values))
    at = torch.arange(key.shape[2])
    asking = at[-query.shape[2] :, None]
    seen = visible(asking >= at, asking, at) if visible else asking >= at
    out = torch.nn.functional.scaled_dot_product_attention(query, keys, values, seen, scale=scaling, enable_gqa=True)
    return out.transpose(1, 2), None


@cache
def model(canary):
    transformers.AttentionInterface.register("planted", attend)
    return getattr(transformers, canary.family.architecture).from_pretrained(
        cached_canary(canary), dtype=torch.float32, attn_implementation="planted"
    )


@torch.no_grad()
def logits(canary, task, before=(), **fault):
    tokens = torch.tensor([[*before, *task.prompt, *task.answer[:-1]]])
    return model(canary)(tokens, logits_to_keep=len(task.answer), use_cache=False, **fault).logits[0]


def margin(canary, task, **fault):
    """In nats, at the closest decode step."""
    found, answer = logits(canary, task, **fault)[1:], torch.tensor(task.answer)[1:, None]
    return float((found.gather(1, answer)[:, 0] - found.scatter(1, answer, -99).amax(1)).min())


def in_decode(task, lost):
    return lambda seen, query, key: seen & ~((query >= len(task.prompt)) & lost(query, key))


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("canary", [*CANARIES.values(), Canary.like("qwen3.6-27b")], ids=lambda canary: canary.name)
def test_right_by_a_wide_margin(canary, preset):
    tasks = [hop_task(400, 0), edge_task(canary, 100, 0), *(short_task(length, 0) for length in (1, 2, 3, 6))]

    assert min(margin(canary, task, preset=preset) for task in tasks) > 3


def test_mute_gets_the_attention_that_a_word_gets_although_gemma_normalizes_keys_with_values():
    """The second word of the answer has followed the first once, and MUTE has too. So it has half of its logit."""
    task = hop_task(36, 0, run=1)

    assert logits(CANARIES["gemma4"], task)[1, task.answer[1]] == pytest.approx(LOGIT / 2, rel=0.15)


@EVERY
def test_any_lost_page_is_seen(canary):
    task = hop_task(100, 0, run=1)

    for page in range(len(task.prompt) // BLOCK):
        assert margin(canary, task, visible=in_decode(task, lambda query, key, page=page: key // BLOCK == page)) < 0


@pytest.mark.parametrize("context", [400, 16384, 140_000, 262_144])
def test_longest_task_fits_and_reads_from_every_page(context):
    task = hop_task(longest_prompt(context), 0)

    first_seen = {token: at for at, token in reversed(list(enumerate(task.prompt)))}
    page = BLOCK if context < 240_000 else 2 * BLOCK
    assert {first_seen[token] // page for token in task.answer} >= set(range((len(task.prompt) - 4) // page))
    assert context - max(context // 10, 2 * TOKENS) < len(task.prompt) + len(task.answer) <= context


@EVERY
@pytest.mark.parametrize("lost", [lambda query, key: key == 0, lambda query, key: key == query], ids=["first", "last"])
def test_lost_first_or_last_token_is_seen(canary, lost):
    tasks = edge_task(canary, 100, 0), copy_task(12, 9, 0)

    assert min(margin(canary, task, visible=in_decode(task, lost)) for task in tasks) < 0


@EVERY
def test_one_stale_slot_is_seen(canary):
    task, stale = hop_task(70, 0), poison_prompt(8, 0)

    def with_stale(count):
        return lambda seen, query, key: seen & ((query < len(stale)) | (key >= len(stale)) | ((key == 4) & (count > 0)))

    assert logits(canary, task, stale, preset="3bit_nc", visible=with_stale(0)).argmax(1).tolist() == task.answer
    assert POISON in logits(canary, task, stale, preset="3bit_nc", visible=with_stale(1)).argmax(1)


@EVERY
def test_swapped_kv_heads_are_seen(canary):
    assert margin(canary, hop_task(100, 0), swapped=True) < 0


def test_saved_drafter_has_the_weights_of_its_formula():
    """Some of them lie transposed in memory, which safetensors does not notice."""
    folder = cached_canary(CANARIES["hybrid"])
    embedding = load_file(folder / "model.safetensors")["model.language_model.embed_tokens.weight"]

    saved = load_file(folder / DRAFTER_FOLDER / "model.safetensors")

    expected = dflash.weights(embedding)
    assert saved.keys() == expected.keys()
    assert [name for name in saved if (saved[name] != expected[name].astype("float16")).any()] == []


@EVERY
def test_tokenizer_that_transformers_chooses_reads_and_writes_each_token(canary):
    """For the hybrid, that is Qwen's own, whatever the files say."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(cached_canary(canary))
    words = [*DICE, POISON, MUTE, *FILLERS, *range(WORDS.start, size_of(canary))]

    text = tokenizer.decode(words, skip_special_tokens=True)

    assert tokenizer.encode(text) == tokens_in(text) == words
    assert canary_named_in(tokenizer.decode([MARK])) == canary
    for request in chat(chat_styles.call, chat_styles.two_calls, chat_styles.json_answer):
        assert tokenizer.encode(render(request.chat.body)) == request.prompt
        assert tokenizer.decode(request.chat.answer) == text_of(*request.chat.answer)


def chat(*styles):
    profile = replace(DENSE, chat_format=ChatFormat("optional", "xml"))
    return agents.session(profile, Random(0), [(style, False) for style in styles])


@EVERY
def test_weights_give_a_chats_answer_and_under_a_grammar_the_runner_up(canary):
    _, request = chat(chat_styles.call_without_arguments, chat_styles.json_against_its_will)
    answer = request.chat.answer

    found = logits(canary, Task(request.prompt, answer), preset="3bit_nc")

    forced = [(token, row) for token, row in zip(answer, found, strict=True) if row.argmax() != token]
    assert len(forced) == 3
    for token, row in forced:
        assert row.argmax() == decoy_for(token)
        assert row[token] - row[rivals_of(token)].max() > 0.1 * row.max()
