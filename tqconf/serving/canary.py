"""A real Qwen3.5 hybrid whose weights are set by formula, so that it copies its prompt through the KV cache.

After token x, greedy decoding gives the token that followed x earlier. The Gated DeltaNet layer hands each
position the code of the token before it. The attention layer uses that code as its key and the token's own
code as its value, so asking for the current token finds its successor. The MTP drafter does the same lookup,
but with the wrong query for every fourth token id, so that drafts get rejected.
"""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor, zeros

VOCABULARY, HIDDEN, MLP = 16384, 640, 256
HEADS, KV_HEADS, HEAD_SIZE, ROTARY = 8, 2, 256, 64
STATE_KEY_HEADS, STATE_HEADS = 2, 4
SPECIAL_TOKENS = ["<|endoftext|>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
WORDS = range(8, VOCABULARY)

# The residual stream's channels. A token's code is CODE random signs.
CODE = 128
CURRENT, PREVIOUS, ANSWER, _, DRAFT_QUERY = (slice(i * CODE, (i + 1) * CODE) for i in range(5))
ONE = 3 * CODE
UNROTATED = slice(ROTARY, ROTARY + CODE)  # the part of a head that RoPE leaves alone

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class CopyTask:
    prompt: list[int]
    answer: list[int]


def copy_task(context: int, count: int, seed: int) -> CopyTask:
    """`context` distinct tokens and a cue from near their start. The answer is the `count` tokens after the cue."""
    words = random.Random(seed).sample(WORDS, context)
    return CopyTask(prompt=[*words, words[5]], answer=words[6 : 6 + count])


def _under(prefix: str, weights: Weights) -> Weights:
    return {f"{prefix}.{name}": tensor for name, tensor in weights.items()}


def _layer(mixer: Weights) -> Weights:
    """The MLP is idle. Qwen3.5's norms multiply by one plus their weight."""
    return mixer | {
        "input_layernorm.weight": zeros(HIDDEN),
        "post_attention_layernorm.weight": zeros(HIDDEN),
        "mlp.gate_proj.weight": zeros(MLP, HIDDEN),
        "mlp.up_proj.weight": zeros(MLP, HIDDEN),
        "mlp.down_proj.weight": zeros(HIDDEN, MLP),
    }


def _previous_token_layer() -> Weights:
    """Constant queries and keys and a fast decay pass each value straight through; the convolution delays it by one."""
    constant = 2 * STATE_KEY_HEADS * CODE  # rows for queries and keys; values follow
    rows = constant + STATE_HEADS * CODE
    qkv, convolution, out = zeros(rows, HIDDEN), zeros(rows, 1, 4), zeros(HIDDEN, STATE_HEADS * CODE)
    qkv[:constant, ONE] = convolution[:constant, 0, -1] = convolution[constant:, 0, -2] = 1
    for head in range(STATE_HEADS):
        signed = (-1) ** head * torch.eye(CODE)  # silu(x) - silu(-x) = x, so heads come in pairs
        qkv[constant + head * CODE :][:CODE, CURRENT] = 3 * signed
        out[PREVIOUS, head * CODE : (head + 1) * CODE] = signed / 5
    gate, write_strength = zeros(STATE_HEADS * CODE, HIDDEN), zeros(STATE_HEADS, HIDDEN)
    gate[:, ONE], write_strength[:, ONE] = 1, 4
    mixer = {
        "in_proj_qkv.weight": qkv,
        "in_proj_z.weight": gate,
        "in_proj_b.weight": write_strength,
        "in_proj_a.weight": zeros(STATE_HEADS, HIDDEN),
        "conv1d.weight": convolution,
        "dt_bias": torch.full((STATE_HEADS,), 3.0),
        "A_log": zeros(STATE_HEADS),
        "norm.weight": torch.ones(CODE),
        "out_proj.weight": out,
    }
    return _layer(_under("linear_attn", mixer))


def _lookup_layer(query_channels: slice) -> Weights:
    query = zeros(HEADS, 2 * HEAD_SIZE, HIDDEN)  # the second half is the output gate
    key, value, out = (
        zeros(KV_HEADS, HEAD_SIZE, HIDDEN),
        zeros(KV_HEADS, HEAD_SIZE, HIDDEN),
        zeros(HIDDEN, HEADS, HEAD_SIZE),
    )
    query[:, UNROTATED, query_channels] = key[:, UNROTATED, PREVIOUS] = value[:, :CODE, CURRENT] = torch.eye(CODE)
    out[ANSWER, :, :CODE] = torch.eye(CODE)[:, None] / HEADS
    mixer = {
        "q_proj.weight": query.flatten(0, 1),
        "k_proj.weight": key.flatten(0, 1),
        "v_proj.weight": value.flatten(0, 1),
        "o_proj.weight": out.flatten(1),
        "q_norm.weight": torch.ones(HEAD_SIZE),
        "k_norm.weight": zeros(HEAD_SIZE),
    }
    return _layer(_under("self_attn", mixer))


def _drafter() -> Weights:
    """Its input is the next token's embedding beside the current hidden state, whose token is the previous one."""
    join = zeros(HIDDEN, 2 * HIDDEN)
    join[CURRENT, CURRENT] = join[DRAFT_QUERY, DRAFT_QUERY] = join[:, HIDDEN:][PREVIOUS, CURRENT] = torch.eye(CODE)
    norms = {f"{name}.weight": zeros(HIDDEN) for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")}
    return {"fc.weight": join} | norms | _under("layers.0", _lookup_layer(DRAFT_QUERY))


def _weights() -> Weights:
    codes = torch.randint(2, (VOCABULARY, CODE), generator=torch.Generator().manual_seed(0)) * 2.0 - 1
    embedding, head = zeros(VOCABULARY, HIDDEN), zeros(VOCABULARY, HIDDEN)
    embedding[:, CURRENT] = embedding[:, DRAFT_QUERY] = codes
    embedding[::4, DRAFT_QUERY] = codes.roll(1, 0)[::4]
    embedding[:, ONE], head[:, ANSWER] = 1, codes / 4
    model = {"embed_tokens.weight": embedding, "norm.weight": zeros(HIDDEN)}
    model |= _under("layers.0", _previous_token_layer()) | _under("layers.1", _lookup_layer(CURRENT))
    return {"lm_head.weight": head} | _under("model.language_model", model) | _under("mtp", _drafter())


def _config() -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": ROTARY / HEAD_SIZE}
    text = {
        "model_type": "qwen3_5_text",
        "dtype": "bfloat16",
        "vocab_size": VOCABULARY,
        "eos_token_id": 0,
        "hidden_size": HIDDEN,
        "hidden_act": "silu",
        "intermediate_size": MLP,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 262144,
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "mtp_num_hidden_layers": 1,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_SIZE,
        "attn_output_gate": True,
        "rope_parameters": rope | {"mrope_section": [11, 11, 10], "mrope_interleaved": True},
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": CODE,
        "linear_value_head_dim": CODE,
        "linear_num_key_heads": STATE_KEY_HEADS,
        "linear_num_value_heads": STATE_HEADS,
        "mamba_ssm_dtype": "float32",
    }
    vision = {"model_type": "qwen3_5", "depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1}
    return {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "text_config": text,
        "vision_config": vision | {"out_hidden_size": HIDDEN, "deepstack_visual_indexes": []},
        "tie_word_embeddings": False,
        "image_token_id": 1,
        "video_token_id": 2,
        "vision_start_token_id": 3,
        "vision_end_token_id": 4,
    }


def write_canary(folder: Path) -> Path:
    """A Hugging Face model folder. The architecture is multimodal, so servers want processor configs too."""
    weights = {name: tensor.bfloat16().contiguous() for name, tensor in _weights().items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})

    names = SPECIAL_TOKENS + [f"t{i}" for i in range(len(SPECIAL_TOKENS), VOCABULARY)]
    tokenizer = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, names[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))

    processor = {
        "processor_class": "Qwen3VLProcessor",
        "size": {"longest_edge": 65536, "shortest_edge": 4096},
        "patch_size": 16,
        "temporal_patch_size": 2,
        "merge_size": 2,
    }
    configs = {
        "config": _config(),
        "tokenizer_config": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": names[0],
            "chat_template": "{% for message in messages %}{{ message.content }} {% endfor %}",
        },
        "preprocessor_config": processor | {"image_processor_type": "Qwen2VLImageProcessorFast"},
        "video_preprocessor_config": processor | {"video_processor_type": "Qwen3VLVideoProcessor"},
    }
    for name, config in configs.items():
        (folder / f"{name}.json").write_text(json.dumps(config, indent=1))
    return folder
