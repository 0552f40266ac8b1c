"""The DFlash drafter in the layers of transformers' Qwen3, on the hybrid canary."""

from functools import cache

import pytest
import torch
import transformers

from tests.canaries.test_canaries import model
from tqconf.canaries import CANARIES, dflash
from tqconf.canaries.hybrid import WRONG_DRAFT_EVERY
from tqconf.canaries.link_tasks import chain_task
from tqconf.canaries.tasks import copy_task

pytestmark = pytest.mark.servers

HYBRID = CANARIES["hybrid"]


@cache
def drafter():
    embedding = model(HYBRID).get_input_embeddings().weight.detach().numpy()
    weights = {name: torch.tensor(x).half().float() for name, x in dflash.weights(embedding).items()}
    qwen = transformers.Qwen3Model(transformers.Qwen3Config(**dflash.config(HYBRID) | {"vocab_size": 1})).float()
    loaded = qwen.load_state_dict(weights, strict=False)
    assert (loaded.missing_keys, loaded.unexpected_keys) == (
        ["embed_tokens.weight"],
        ["fc.weight", "hidden_norm.weight"],
    )
    return qwen, weights["fc.weight"]


@torch.no_grad()
def drafts(task, size=dflash.BLOCK):
    """Yield each token of the answer, what follows it there, and the block that is drafted after it."""
    target, (qwen, projection) = model(HYBRID), drafter()
    tokens = [*task.prompt, *task.answer]
    states = target(torch.tensor([tokens]), output_hidden_states=True, logits_to_keep=1).hidden_states
    context = qwen.norm(torch.cat([states[layer + 1] for layer in dflash.TARGET_LAYERS], -1) @ projection.T)
    for at in range(len(task.prompt), len(tokens) - size):
        block = target.get_input_embeddings()(torch.tensor([[tokens[at], *[dflash.MASK] * (size - 1)]]))
        turns = qwen.rotary_emb(block, torch.arange(at + size)[None])
        sees_all = torch.zeros(1, 1, at + size, at + size)
        for layer in qwen.layers:
            block = layer(torch.cat([context[:, :at], block], 1), sees_all, position_embeddings=turns)[:, at:]
        yield tokens[at], tokens[at + 1 : at + size], target.lm_head(qwen.norm(block))[0, 1:].argmax(1).tolist()


def accepted(wanted, drafted):
    return next((at for at, pair in enumerate(zip(wanted, drafted, strict=True)) if pair[0] != pair[1]), len(wanted))


@pytest.mark.parametrize("size", [2, 4, dflash.BLOCK])
def test_block_is_right_up_to_a_fourth_token_id_or_its_last_hop(size):
    found = list(drafts(copy_task(36, 12 + size, 4), size))

    for last, wanted, drafted in found:
        right = [token % WRONG_DRAFT_EVERY != 0 for token in [last, *wanted[:-1]]]
        assert accepted(wanted, drafted) == min([*right, False].index(False), dflash.HOPS)
    assert {accepted(wanted, drafted) for _, wanted, drafted in found} >= {0, min(size - 1, dflash.HOPS)}


def test_some_links_are_accepted_so_that_a_rollback_keeps_part_of_a_block():
    counts = [accepted(wanted, drafted) for _, wanted, drafted in drafts(chain_task(16, 0), size=3)]

    assert set(counts) == {0, 1}
