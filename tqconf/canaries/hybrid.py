"""The hybrid canary: a Qwen3.5 with two Gated DeltaNet layers, two attention layers and an MTP drafter.

The first layer hands each position the label of the token before it. Attention uses that label as its key and the
token's own code as its value, so asking for the current token's label finds its successor. The drafter does the same
lookup, but asks wrongly after every fourth token id, so that drafts get rejected. The other two layers decide only the
tokens of links.py.
"""

from typing import Any

import numpy as np

from tqconf.canaries import Canary, links, vocabulary
from tqconf.canaries import hybrid_layers as layers
from tqconf.canaries.dice import add_dice
from tqconf.canaries.hybrid_layers import HIDDEN, ONE, SHARED, Weights, idle_norms, under
from tqconf.canaries.links import Spelled
from tqconf.canaries.vocabulary import BIAS, CODE, ECHOES, FIRST, LAST, LINKS, LOGIT, POISON, SIZE, codes, reserve

WRONG_DRAFT_EVERY = 4
LAYER_TYPES = ["linear_attention", "full_attention"] * 2

# A spelling's bit is worth 3 nats if it is right, and costs as much if it is wrong; 9 if the state says -1. So numbers
# can differ by 12 nats in their best spelling. IDLE's head start exceeds that, and a number's own logit exceeds both.
BIT_LOGIT, IDLE_LOGIT, NUMBER_LOGIT = 3, 14, 128


def _drafter(canary: Canary) -> Weights:
    """Return the MTP head. Its input is the next token's embedding, beside the hidden state of the token before.

    It takes the latches as they were, and the window's bits for set. So it is also wrong where one of those changes.
    """
    of_embedding, of_hidden = np.eye(HIDDEN), np.zeros((HIDDEN, HIDDEN))
    of_hidden[layers.PREVIOUS, layers.LABEL] = np.eye(CODE)
    for head in range(layers.STATE_HEADS):
        if head < links.LATCHES:
            of_hidden[layers.BITS + head, layers.BITS + head] = 1
        else:
            of_embedding[layers.BITS + head, ONE] = 1 / BIAS
    norms = idle_norms("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
    lookup = under("layers.0", layers.successor_layer(canary, layers.DRAFT_QUERY))
    return {"fc.weight": np.hstack([of_embedding, of_hidden])} | norms | lookup


def _embedding() -> np.ndarray:
    labels = np.random.RandomState(1).choice([-1.0, 1.0], (ECHOES.stop, CODE))
    labels[:, :SHARED] = (-1.0) ** np.arange(SHARED)
    labels[SIZE:] = labels[SIZE :: links.SPELLINGS].repeat(links.SPELLINGS, axis=0)
    own = np.arange(CODE) >= SHARED
    queries = labels * own
    queries[LAST] = queries[FIRST]  # LAST only ever follows FIRST, so it finds its own slot
    queries[FIRST] = -labels[FIRST] * ~own * (own.sum() / SHARED) ** 0.5  # every slot but the first scores low
    numbers = [Spelled.of(token).number for token in LINKS]
    queries[ECHOES] = queries[LINKS]
    queries[LINKS] = queries[[links.question(number) for number in numbers]]
    queries[_spellings_of(links.TURN)] = queries[Spelled(links.START).echo]

    table = np.zeros((ECHOES.stop, HIDDEN), np.float32)
    table[:, layers.LABEL] = labels
    table[:SIZE, layers.VALUE] = codes()
    table[:, layers.QUERY] = table[:, layers.DRAFT_QUERY] = queries
    table[:SIZE:WRONG_DRAFT_EVERY, layers.DRAFT_QUERY] = np.roll(queries[:SIZE], 1, axis=0)[::WRONG_DRAFT_EVERY]
    table[:, ONE] = BIAS
    table[POISON, layers.FLAG] = 1
    table[:, layers.WINDOW_BIT] = np.where(links.window_bits(), 1, -1)
    for latch, actions in enumerate(links.actions()[numbers].T):
        table[LINKS, layers.WRITES + latch] = np.isin(actions, [links.RAISE, links.LOWER])
        table[LINKS, layers.CLEARS + latch] = actions == links.CLEAR
        table[LINKS, layers.WRITTEN + latch] = np.select([actions == links.RAISE, actions == links.LOWER], [1, -1])
    return table


def _spellings_of(number: int) -> list[int]:
    return [Spelled(number).link + spelling for spelling in range(links.SPELLINGS)]


def _head() -> np.ndarray:
    head = np.zeros((ECHOES.stop, HIDDEN), np.float32)
    head[:SIZE, layers.ANSWER] = codes() * LOGIT / CODE
    for tokens, code, bits in [(LINKS, layers.ANSWER, layers.BITS), (ECHOES, layers.RECALLED, layers.RECALLED_BITS)]:
        for token in tokens:
            number, latch, window = Spelled.of(token)
            head[token, code] = codes()[links.answer(number)] * NUMBER_LOGIT / CODE
            head[token, ONE] = IDLE_LOGIT / BIAS if number == links.IDLE else 0
            window_head = links.LATCHES + links.DELAYS.index(links.delay_read_by(number))
            for state_head, is_set in [(links.latch_read_by(number), latch), (window_head, window)]:
                sign = 1 if is_set else -1  # of a logit that is positive for +1, and negative for 0 and -1
                head[token, bits + state_head] = sign * 2 * BIT_LOGIT
                head[token, ONE] -= sign * BIT_LOGIT / BIAS
    return head


def embedding_and_head() -> tuple[np.ndarray, np.ndarray]:
    embedding, head = _embedding(), _head()
    add_dice(embedding, head, layers.DICE_CHANNELS)
    turn = _spellings_of(links.TURN)
    reserve(embedding, head, layers.AFTER_LINKS, after=[token for token in LINKS if token not in turn], only=LINKS)
    reserve(embedding, head, layers.AFTER_ECHOES, after=[*ECHOES, *turn], only=ECHOES)
    return embedding, head


def weights(canary: Canary) -> Weights:
    embedding, head = embedding_and_head()
    model = {"embed_tokens.weight": embedding} | idle_norms("norm")
    stack = [
        layers.previous_token_layer(),
        layers.successor_layer(canary, layers.QUERY),
        layers.bits_layer(),
        layers.recall_layer(canary),
    ]
    for index, layer in enumerate(stack):
        model |= under(f"layers.{index}", layer)
    return {"lm_head.weight": head} | under("model.language_model", model) | under("mtp", _drafter(canary))


def configs(canary: Canary) -> dict[str, dict[str, Any]]:
    """Return the JSON files by name. The architecture is multimodal, so servers want processor configs too."""
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": layers.ROTARY / layers.HEAD_DIM}
    text = vocabulary.common_config(canary) | {
        "model_type": "qwen3_5_text",
        "hidden_size": HIDDEN,
        "hidden_act": "silu",
        "intermediate_size": layers.MLP,
        "num_hidden_layers": len(LAYER_TYPES),
        "layer_types": LAYER_TYPES,
        "mtp_num_hidden_layers": 1,
        "attn_output_gate": True,
        "rope_parameters": rope | {"mrope_section": [11, 11, 10], "mrope_interleaved": True},
        "linear_conv_kernel_dim": layers.WINDOW,
        "linear_key_head_dim": CODE,
        "linear_value_head_dim": CODE,
        "linear_num_key_heads": layers.STATE_KEY_HEADS,
        "linear_num_value_heads": layers.STATE_HEADS,
        "mamba_ssm_dtype": "float32",
    }
    vision = {"model_type": "qwen3_5", "depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}
    vision_tokens = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
    processor = {
        "processor_class": "Qwen3VLProcessor",
        "size": {"longest_edge": 65536, "shortest_edge": 4096},
        "patch_size": 16,
        "temporal_patch_size": 2,
        "merge_size": 2,
    }
    return {
        "config": {
            "architectures": [canary.family.architecture],
            "model_type": "qwen3_5",
            "text_config": text,
            "vision_config": vision | {"out_hidden_size": HIDDEN, "deepstack_visual_indexes": []},
            "tie_word_embeddings": False,
            **dict(zip(vision_tokens, vocabulary.VISION, strict=True)),
        },
        "preprocessor_config": processor | {"image_processor_type": "Qwen2VLImageProcessorFast"},
        "video_preprocessor_config": processor | {"video_processor_type": "Qwen3VLVideoProcessor"},
    }
