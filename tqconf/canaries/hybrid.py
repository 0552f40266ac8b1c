"""The hybrid canary: a Qwen3.5 with one Gated DeltaNet layer, one attention layer and an MTP drafter.

The Gated DeltaNet layer hands each position the label of the token before it. Attention uses that label as its key
and the token's own code as its value, so asking for the current token's label finds its successor. The drafter does
the same lookup, but asks wrongly after every fourth token id, so that drafts get rejected.
"""

from typing import Any

import numpy as np

from tqconf.canaries import Canary, vocabulary
from tqconf.canaries.vocabulary import BIAS, CODE, FIRST, LAST, LOGIT, POISON, SIZE, codes, signs

HIDDEN, MLP, HEAD_DIM, ROTARY = 7 * CODE, 256, 256, 64
STATE_KEY_HEADS, STATE_HEADS = 2, 4
WRONG_DRAFT_EVERY = 4

# The residual stream's channels. A label is CODE signs, which pass through Gated DeltaNet's norms intact.
LABEL, PREVIOUS, VALUE, ANSWER, QUERY, DRAFT_QUERY = (slice(i * CODE, (i + 1) * CODE) for i in range(6))
ONE, FLAG = 6 * CODE, 6 * CODE + 1
# All labels start with the same signs. Only slot 0, which has no token before it, lacks them.
SHARED = 16

# A head's dimensions, past those that RoPE turns.
LOOKUP, POISON_DIM, BALLAST_DIM = slice(ROTARY, ROTARY + CODE), ROTARY + CODE, ROTARY + CODE + 1
POISON_BID = 14.0  # a query's share for the poison key, against a norm of 10.6 for the label
# Nats for a match. Sharp heads decide the token. Soft ones are not saturated, so log-probabilities follow the scores.
SHARP_SCORE, SOFT_SCORE = 80, 8

Weights = dict[str, np.ndarray]


def _under(prefix: str, weights: Weights) -> Weights:
    return {f"{prefix}.{name}": tensor for name, tensor in weights.items()}


def _norms(*names: str) -> Weights:
    """Return weights with which these norms change nothing. Qwen3.5's norms multiply by one plus their weight."""
    return {f"{name}.weight": np.full(HIDDEN, BIAS / HIDDEN**0.5 - 1) for name in names}


def _layer(mixer: Weights) -> Weights:
    idle = {"gate_proj": (MLP, HIDDEN), "up_proj": (MLP, HIDDEN), "down_proj": (HIDDEN, MLP)}
    mlp = {f"mlp.{name}.weight": np.zeros(shape) for name, shape in idle.items()}
    return mixer | mlp | _norms("input_layernorm", "post_attention_layernorm")


def _previous_token_layer() -> Weights:
    """Return a layer whose convolution delays each value by one token. Its state decays fast, and passes values on."""
    constant = 2 * STATE_KEY_HEADS * CODE  # rows for queries and keys; values follow
    rows = constant + STATE_HEADS * CODE
    qkv = np.zeros((rows, HIDDEN))
    convolution = np.zeros((rows, 1, 4))
    out = np.zeros((HIDDEN, STATE_HEADS * CODE))
    qkv[:constant, ONE] = 1 / BIAS
    convolution[:constant, 0, -1] = convolution[constant:, 0, -2] = 1
    for head in range(STATE_HEADS):
        signed = (-1) ** head * np.eye(CODE)  # silu(x) - silu(-x) = x, so heads come in pairs
        qkv[constant + head * CODE :][:CODE, LABEL] = 3 * signed
        out[PREVIOUS, head * CODE : (head + 1) * CODE] = signed / 2
    gate = np.zeros((STATE_HEADS * CODE, HIDDEN))
    gate[:, ONE] = 1 / BIAS
    write_strength = np.zeros((STATE_HEADS, HIDDEN))
    write_strength[:, ONE] = 4 / BIAS
    mixer = {
        "in_proj_qkv.weight": qkv,
        "in_proj_z.weight": gate,
        "in_proj_b.weight": write_strength,
        "in_proj_a.weight": np.zeros((STATE_HEADS, HIDDEN)),
        "conv1d.weight": convolution,
        "dt_bias": np.full(STATE_HEADS, 3.0),
        "A_log": np.zeros(STATE_HEADS),
        "norm.weight": np.ones(CODE),
        "out_proj.weight": out,
    }
    return _layer(_under("linear_attn", mixer))


def _lookup_layer(canary: Canary, asking: slice) -> Weights:
    """Return the attention layer. Queries are normalized, so a soft head has ballast that the norm's weight removes."""
    group = canary.heads // canary.kv_heads
    query = np.zeros((canary.heads, 2 * HEAD_DIM, HIDDEN))  # the second half is a gate, which halves the output
    key, value = np.zeros((2, canary.kv_heads, HEAD_DIM, HIDDEN))
    out = np.zeros((HIDDEN, canary.heads, HEAD_DIM))
    for head in range(canary.heads):
        kv_head = head // group
        flip = signs(kv_head, CODE)
        query[head, LOOKUP, asking] = key[kv_head, LOOKUP, PREVIOUS] = value[kv_head, :CODE, VALUE] = flip
        out[ANSWER, head, :CODE] = 2 * flip / canary.heads
    query_norm = np.hypot(POISON_BID, (CODE - SHARED) ** 0.5)
    query[:, POISON_DIM, ONE] = POISON_BID / BIAS
    key[:, POISON_DIM, FLAG] = 64
    query[1::2, BALLAST_DIM, ONE] = query_norm * ((SHARP_SCORE / SOFT_SCORE) ** 2 - 1) ** 0.5 / BIAS
    match_cosine = (CODE - SHARED) / (query_norm * CODE**0.5)
    gain = np.full(HEAD_DIM, SHARP_SCORE / (match_cosine * HEAD_DIM**0.5))
    gain[BALLAST_DIM] = 0
    mixer = {
        "q_proj.weight": query.reshape(-1, HIDDEN),
        "k_proj.weight": key.reshape(-1, HIDDEN),
        "v_proj.weight": value.reshape(-1, HIDDEN),
        "o_proj.weight": out.reshape(HIDDEN, -1),
        "q_norm.weight": gain - 1,
        "k_norm.weight": np.zeros(HEAD_DIM),
    }
    return _layer(_under("self_attn", mixer))


def _drafter(canary: Canary) -> Weights:
    """Return the MTP head. Its input is the next token's embedding, beside the hidden state of the token before."""
    join = np.eye(HIDDEN, 2 * HIDDEN)
    join[:, HIDDEN:][PREVIOUS, LABEL] = np.eye(CODE)
    norms = _norms("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
    return {"fc.weight": join} | norms | _under("layers.0", _lookup_layer(canary, DRAFT_QUERY))


def _embedding() -> np.ndarray:
    labels = np.random.RandomState(1).choice([-1.0, 1.0], (SIZE, CODE))
    labels[:, :SHARED] = (-1.0) ** np.arange(SHARED)
    own = np.arange(CODE) >= SHARED
    queries = labels * own
    queries[LAST] = queries[FIRST]  # LAST only ever follows FIRST, so it finds its own slot
    queries[FIRST] = -labels[FIRST] * ~own * (own.sum() / SHARED) ** 0.5  # every slot but the first scores low
    table = np.zeros((SIZE, HIDDEN))
    table[:, LABEL] = labels
    table[:, VALUE] = codes()
    table[:, QUERY] = table[:, DRAFT_QUERY] = queries
    table[::WRONG_DRAFT_EVERY, DRAFT_QUERY] = np.roll(queries, 1, axis=0)[::WRONG_DRAFT_EVERY]
    table[:, ONE] = BIAS
    table[POISON, FLAG] = 1
    return table


def weights(canary: Canary) -> Weights:
    head = np.zeros((SIZE, HIDDEN))
    head[:, ANSWER] = codes() * LOGIT / CODE
    model = {"embed_tokens.weight": _embedding()} | _norms("norm")
    model |= _under("layers.0", _previous_token_layer()) | _under("layers.1", _lookup_layer(canary, QUERY))
    return {"lm_head.weight": head} | _under("model.language_model", model) | _under("mtp", _drafter(canary))


def configs(canary: Canary) -> dict[str, dict[str, Any]]:
    """Return the JSON files by name. The architecture is multimodal, so servers want processor configs too."""
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": ROTARY / HEAD_DIM}
    text = vocabulary.common_config(canary) | {
        "model_type": "qwen3_5_text",
        "hidden_size": HIDDEN,
        "hidden_act": "silu",
        "intermediate_size": MLP,
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "mtp_num_hidden_layers": 1,
        "attn_output_gate": True,
        "rope_parameters": rope | {"mrope_section": [11, 11, 10], "mrope_interleaved": True},
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": CODE,
        "linear_value_head_dim": CODE,
        "linear_num_key_heads": STATE_KEY_HEADS,
        "linear_num_value_heads": STATE_HEADS,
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
            "architectures": ["Qwen3_5ForConditionalGeneration"],
            "model_type": "qwen3_5",
            "text_config": text,
            "vision_config": vision | {"out_hidden_size": HIDDEN, "deepstack_visual_indexes": []},
            "tie_word_embeddings": False,
            **dict(zip(vision_tokens, vocabulary.VISION, strict=True)),
        },
        "preprocessor_config": processor | {"image_processor_type": "Qwen2VLImageProcessorFast"},
        "video_preprocessor_config": processor | {"video_processor_type": "Qwen3VLVideoProcessor"},
    }
