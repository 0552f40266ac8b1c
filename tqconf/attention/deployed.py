"""The layer and the engine that stand for a deployment. Without a GPU, they keep its settings but not its sizes."""

import json
import math
from dataclasses import replace

import torch

from tqconf.spec.attention import EngineConfig, Layer
from tqconf.spec.deployment import Deployment, EffectiveSettings
from tqconf.spec.models import text_config

SMALL_CONTEXT = 256
SMALL_REQUESTS = 3
MOST_STEP_TOKENS = 8192  # on a GPU
CACHE_TOKENS = 16384  # on a GPU, beside one longest context


def real_layer(deployment: Deployment, settings: EffectiveSettings) -> Layer:
    dtype = getattr(torch, settings.dtype)
    heads = settings.query_heads, settings.kv_heads
    return Layer(deployment.preset, settings.head_dim, *heads, dtype=dtype, splits=settings.splits)


def real_engine(deployment: Deployment, settings: EffectiveSettings) -> EngineConfig:
    """Return one rank of the deployment's engine, with its real sizes but for the tokens in a step."""
    chunk = min(settings.max_chunk, MOST_STEP_TOKENS)
    return EngineConfig(
        real_layer(deployment, settings),
        model="hybrid" if settings.hybrid or settings.speculation == "mtp" else "dense",
        speculation=settings.speculation,
        drafts=settings.drafts,
        graphs=settings.graph_mode,
        chunked_prefill=settings.chunked_prefill,
        max_requests=min(settings.max_requests, chunk),
        max_context=settings.max_context if settings.chunked_prefill else min(settings.max_context, MOST_STEP_TOKENS),
        max_chunk=chunk,
        cache_tokens=settings.max_context + CACHE_TOKENS,
        model_kv_heads=text_config(json.loads(deployment.model)).get("num_key_value_heads"),
        flags=deployment.flags,
    )


def engine_of(deployment: Deployment, settings: EffectiveSettings, device: torch.device) -> EngineConfig:
    """Return the deployment's engine. On the CPU, whose time grows with each head, it has only two."""
    real = real_engine(deployment, settings)
    if device.type != "cpu":
        return real
    return replace(
        real,
        layer=replace(real.layer, query_heads=2, kv_heads=1, splits=1),
        max_requests=min(settings.max_requests, SMALL_REQUESTS),
        max_context=SMALL_CONTEXT,
        max_chunk=min(settings.max_chunk, SMALL_CONTEXT),
        cache_tokens=None,
    )


def with_scratch_in_proportion(config: EngineConfig, settings: EffectiveSettings) -> EngineConfig:
    """Return a small engine whose decode scratch holds the same share of a longest context as the deployment's does.

    That share decides whether a long chunk fits into a workspace that only decode has made. All shares above two are
    alike.
    """
    if config.max_context == settings.max_context and config.max_requests == settings.max_requests:
        return config
    rows = settings.max_requests * settings.splits * settings.query_heads / settings.kv_heads
    small_rows = min(rows / settings.max_context, 2) * config.max_context
    heads = min(settings.kv_heads, 2) if settings.gpus > 1 else 1  # a rank's one head cannot be divided once more
    layer = replace(config.layer, query_heads=heads, kv_heads=heads, splits=math.ceil(small_rows))
    return replace(config, layer=layer, max_requests=1)


def captured_requests(config: EngineConfig, settings: EffectiveSettings) -> int:
    """Return the largest batch to capture: all requests if the deployment's graphs hold all of its own, else fewer."""
    held = settings.largest_graph // config.decode_len
    if held >= settings.max_requests:
        return config.max_requests
    return max(1, held * config.max_requests // settings.max_requests)
