"""What a canary and its MTP head compute, from symbols in place of weights.

A hidden state spells two token ids: the token at its position, and the one that the canary says next.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from tqconf.canaries import dice
from tqconf.canaries.hybrid import WRONG_DRAFT_EVERY
from tqconf.canaries.rule import Rule
from tqconf.canaries.vocabulary import BARRED, DICE, LOGIT, POISON, RUNNERS_UP, SIZE, likeness
from tqconf.subjects.vllm.symbolic.caches import Context, attend, recur, tokens_of

_CHANNELS = 4  # two ids of two bytes. bfloat16 holds a byte exactly.


def _read_hidden(hidden: Tensor) -> np.ndarray:
    return hidden[:, :_CHANNELS].to(torch.uint8).contiguous().numpy().view(np.uint16).astype(np.int64)


def _answers(context: Context) -> Iterator[int]:
    """Yield what the canary says after each of the request's new tokens. Where nothing is right, it repeats itself."""
    tokens = tokens_of(context.symbols).tolist()
    new = context.rows.stop - context.rows.start
    rule = Rule(tokens[:-new])
    for token in [POISON] * (new - len(tokens)) + tokens[-new:]:
        rule.read(token)
        yield token if (answer := rule.answer()) is None else answer


class SymbolicModel:
    def __init__(self, model: Any, model_config: Any) -> None:
        self._layers = [module for module in model.modules() if isinstance(module, AttentionLayerBase)]
        self._config = model_config

    def forward(self, input_ids: Tensor, positions: Tensor, hidden_states: Tensor | None = None, **_: Any) -> Tensor:
        """Run the layers. Only a drafter is given `hidden_states`."""
        tokens, places = input_ids.numpy(), positions.reshape(-1, len(input_ids))[0].numpy()
        step = get_forward_context()
        attended, recurrent = [], []
        for layer in self._layers:
            if isinstance(layer.kv_cache, Tensor):
                metadata, slots = step.attn_metadata[layer.layer_name], step.slot_mapping[layer.layer_name]
                attended.append(attend(layer, metadata, slots.numpy(), tokens, places))
            else:
                recurrent.append(recur(layer, step.attn_metadata[layer.prefix], tokens, places))

        answers = np.full(len(tokens), POISON)
        for contexts in zip(*attended, strict=True):
            rows = contexts[0].rows
            answers[rows] = list(_answers(contexts[0]))
            if hidden_states is None:
                answers[rows][~_is_sound(contexts, recurrent, tokens[rows])] = POISON
            else:
                answers[rows][_drafts_wrongly(contexts[0], hidden_states[rows])] = POISON
        hidden = torch.zeros(len(tokens), self._config.get_hidden_size(), dtype=self._config.dtype)
        hidden[:, :_CHANNELS] = torch.from_numpy(np.stack([tokens, answers], 1).astype(np.uint16).view(np.uint8))
        return hidden

    def compute_logits(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        logits = np.zeros((len(hidden_states), self._config.get_vocab_size()), np.float32)
        logits[:, DICE] = BARRED
        for row, (token, answer) in zip(logits, _read_hidden(hidden_states).tolist(), strict=True):
            if token in DICE and answer != POISON:
                row[:] = BARRED
                row[list(DICE)] = dice.logits_after(token)
            else:
                if answer < SIZE:  # for a grammar that forbids it. A link has no code of its own.
                    row[RUNNERS_UP] = LOGIT * likeness()[answer]
                row[answer % len(row)] = LOGIT
        return torch.from_numpy(logits).to(self._config.dtype)


def _is_sound(contexts: tuple[Context, ...], recurrent: list[np.ndarray], tokens: np.ndarray) -> np.ndarray:
    """Tell for each new token whether every layer holds one and the same text, which ends in that token."""
    first = contexts[0]
    if len(first.symbols) < len(tokens):
        return np.zeros(len(tokens), bool)
    own = first.symbols[-len(tokens) :]
    sound = tokens_of(own) == tokens
    for context in contexts:
        sound &= context.symbols[-len(tokens) :] == own
        sound &= np.arange(len(first.symbols))[-len(tokens) :] < context.intact_tokens()
    for symbols in recurrent:
        sound &= symbols[first.rows] == own
    return np.asarray(sound)


def _drafts_wrongly(context: Context, hidden_states: Tensor) -> np.ndarray:
    """Tell where the drafter is wrong: on purpose, or since its hidden state is not that of the token before."""
    given = _read_hidden(hidden_states)[:, 0]
    tokens = np.pad(tokens_of(context.symbols), (len(given) + 1, 0))
    own, before = tokens[-len(given) :], tokens[-len(given) - 1 : -1]
    return np.asarray((own % WRONG_DRAFT_EVERY == 0) & ~np.isin(own, DICE) | (given != before))
