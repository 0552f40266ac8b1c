"""A hybrid model under speculation: a prompt of one token that joins a running request is wrong from its second token.

The scheduler pads that prompt with placeholder drafts, to the length of a verify step. With nothing computed yet, the
model runner takes it for a prefill, so Gated DeltaNet's convolution window and recurrent state keep the placeholders.
This test boots an engine on a small Qwen3.5 with random weights and an MTP head. Its KV cache is not quantized.
"""

import json
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from vllm import EngineArgs, LLMEngine, SamplingParams

from tqconf.scripts.parts.gpu import require_gpu
from tqconf.scripts.parts.verdict import Observation, control, judge

VOCABULARY = 256
HIDDEN = 1024
MODEL = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "mtp_num_hidden_layers": 1,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mamba_ssm_dtype": "float32",
}
DELTA_NET = {
    "linear_attn.in_proj_qkv.weight": (1024, HIDDEN),
    "linear_attn.in_proj_z.weight": (512, HIDDEN),
    "linear_attn.in_proj_a.weight": (4, HIDDEN),
    "linear_attn.in_proj_b.weight": (4, HIDDEN),
    "linear_attn.conv1d.weight": (1024, 1, 4),
    "linear_attn.A_log": (4,),
    "linear_attn.dt_bias": (4,),
    "linear_attn.norm.weight": (128,),
    "linear_attn.out_proj.weight": (HIDDEN, 512),
}
ATTENTION = {
    "self_attn.q_proj.weight": (4096, HIDDEN),
    "self_attn.k_proj.weight": (512, HIDDEN),
    "self_attn.v_proj.weight": (512, HIDDEN),
    "self_attn.q_norm.weight": (256,),
    "self_attn.k_norm.weight": (256,),
    "self_attn.o_proj.weight": (HIDDEN, 2048),
}
EVERY_LAYER = {
    "input_layernorm.weight": (HIDDEN,),
    "post_attention_layernorm.weight": (HIDDEN,),
    "mlp.gate_proj.weight": (256, HIDDEN),
    "mlp.up_proj.weight": (256, HIDDEN),
    "mlp.down_proj.weight": (HIDDEN, 256),
}
OUTSIDE_LAYERS = {
    "model.embed_tokens.weight": (VOCABULARY, HIDDEN),
    "model.norm.weight": (HIDDEN,),
    "lm_head.weight": (VOCABULARY, HIDDEN),
    "mtp.fc.weight": (HIDDEN, 2 * HIDDEN),
    "mtp.norm.weight": (HIDDEN,),
    "mtp.pre_fc_norm_embedding.weight": (HIDDEN,),
    "mtp.pre_fc_norm_hidden.weight": (HIDDEN,),
}
# The logits have a spread of 1. Some 50 roundings to bfloat16, of at most 2^-8 each, add in squares to 0.03.
LIMIT = 0.1
# After each of these, the likeliest token was measured to lead by 0.4 or more, so rounding does not choose it.
PROMPT_OF_ONE = [1]
PROMPT_OF_TWO = [11, 7]


class Generated(NamedTuple):
    tokens: list[int]
    logprobs: list[list[float]]  # of the whole vocabulary, at each token


def write_model(folder: Path) -> None:
    shapes: dict[str, tuple[int, ...]] = dict(OUTSIDE_LAYERS)
    mixers = {f"model.layers.{index}": mixer for index, mixer in enumerate([DELTA_NET, ATTENTION] * 2)}
    for layer, mixer in (mixers | {"mtp.layers.0": ATTENTION}).items():
        shapes |= {f"{layer}.{name}": shape for name, shape in (mixer | EVERY_LAYER).items()}
    generator = torch.Generator().manual_seed(0)
    weights = {name: torch.randn(shape, generator=generator) / shape[-1] ** 0.5 for name, shape in shapes.items()}
    for name, weight in weights.items():
        if name.endswith("linear_attn.norm.weight"):
            weight.fill_(1)  # the other norms multiply by one plus their weight
        elif name.endswith("A_log"):
            weight.fill_(-2)  # the state decays by about a tenth with each token
    torch.save({name: weight.bfloat16() for name, weight in weights.items()}, folder / "pytorch_model.bin")
    (folder / "config.json").write_text(json.dumps(MODEL))


def start_engine(folder: str) -> Any:
    """Return an engine that runs in this process, and so takes a step only when it is told to."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"  # FlashInfer's sampler and prefill kernel would need nvcc
    arguments = EngineArgs(
        model=folder,
        skip_tokenizer_init=True,
        speculative_config={"method": "mtp", "num_speculative_tokens": 3},
        gdn_prefill_backend="triton",
        enforce_eager=True,
        max_model_len=512,
        max_num_seqs=4,
        max_logprobs=VOCABULARY,
        kv_cache_memory_bytes=2**27,
        gpu_memory_utilization=0.02,  # only the check for free memory reads this
    )
    return LLMEngine.from_engine_args(arguments)


def step_until(engine: Any, request: str, tokens: int) -> Any:
    """Step the engine until a request has that many tokens, and return its completion."""
    for _ in range(50):
        for output in engine.step():
            if output.request_id == request and len(output.outputs[0].token_ids) >= tokens:
                return output.outputs[0]
    raise RuntimeError(f"the request {request!r} did not get {tokens} tokens")


def complete(engine: Any, prompt: list[int]) -> Generated:
    sampling = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=VOCABULARY)
    engine.add_request("short", {"prompt_token_ids": prompt}, sampling)
    completion = step_until(engine, "short", tokens=4)
    logprobs = [[row[token].logprob for token in range(VOCABULARY)] for row in completion.logprobs]
    return Generated(list(completion.token_ids), logprobs)


def answer_alone_and_joining(*prompts: list[int]) -> list[tuple[Generated, Generated]]:
    """Return each prompt's answer from an idle engine, and from one in which another request is decoding."""
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        engine = start_engine(folder)
    alone = [complete(engine, prompt) for prompt in prompts]

    sampling = SamplingParams(temperature=0, max_tokens=400, ignore_eos=True)
    engine.add_request("long", {"prompt_token_ids": list(range(100, 116))}, sampling)
    step_until(engine, "long", tokens=2)
    joining = [complete(engine, prompt) for prompt in prompts]
    if not engine.has_unfinished_requests():
        raise RuntimeError("the running request ended before the others had joined it")
    return list(zip(alone, joining, strict=True))


def same_as_alone(what: str, alone: Generated, joining: Generated) -> Observation:
    """Compare the log-probabilities at the first two tokens. At later ones, a near tie may have parted the answers."""
    differences = torch.tensor(joining.logprobs[:2]) - torch.tensor(alone.logprobs[:2])
    first, second = differences.square().mean(dim=1).sqrt().tolist()
    if first <= LIMIT and joining.tokens[0] != alone.tokens[0]:
        raise RuntimeError("rounding chose the first token, so the second ones cannot be compared")
    expected = f"tokens {alone.tokens} as when alone, and log-probabilities within {LIMIT} (root mean square)"
    got = f"tokens {joining.tokens}, and log-probabilities off by {first:.3f} at the first, {second:.3f} at the second"
    return Observation(what, expected, got, right=first <= LIMIT and second <= LIMIT)


def test_prompt_of_one_token_joins_a_running_request() -> None:
    require_gpu()
    prompts = (PROMPT_OF_ONE, PROMPT_OF_TWO, PROMPT_OF_ONE)
    # An engine leaves global state behind, so it gets a process of its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        (alone, joining), of_two, (alone_again, _) = child.submit(answer_alone_and_joining, *prompts).result()

    control(same_as_alone("A prompt of two tokens that joins a running request", *of_two))
    judge(
        same_as_alone("A prompt of one token that joins it", alone, joining),
        # To run that prompt as a verify step is no fix: it then starts from the state that the last request left.
        same_as_alone("The same, on an idle engine that has served another request", alone, alone_again),
    )
