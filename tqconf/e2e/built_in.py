"""The servers of a run that has no recipe and no running server: vLLM on each canary, with each preset."""

import json
from dataclasses import replace

from reference_kernels.formats import DEFAULT_PRESET, PRESETS
from tqconf.canaries import CANARIES, Canary, Kind, ballast, dflash, dflash2
from tqconf.canaries.files import DFLASH2_FOLDER
from tqconf.machine.gpus import Gpu
from tqconf.servers.engines.base import Recipe
from tqconf.servers.engines.vllm import SMALL_CACHE_WORKER, VLLM
from tqconf.servers.engines.vllm_canary import CANARY_REQUESTS, CROWDED_REQUESTS, SMALL_OFFLOADING
from tqconf.servers.engines.vllm_flags import SKIP_LAYERS
from tqconf.servers.engines.vllm_parsers import AUTO_TOOLS, REASONING_PARSER, TOOL_PARSER
from tqconf.servers.server_spec import ServerSpec
from tqconf.spec.needs import Need

DRAFTS = 3
BALLAST_CONTEXT = 110_000
USABLE = 0.9  # of a GPU's memory
_DRAFTER_FIELDS: dict[str, dict[str, object]] = {
    "ngram": {"prompt_lookup_max": 3, "prompt_lookup_min": 1},
    # Its attention is not causal, which TurboQuant's backend does not offer.
    "dflash": {"num_speculative_tokens": dflash.BLOCK - 1, "kv_cache_dtype": "auto"},
    "dflash2": {
        "method": "dflash",
        "model": DFLASH2_FOLDER,
        "num_speculative_tokens": dflash2.DRAFTS,
        "kv_cache_dtype": "auto",
    },
}
_TOOL_PARSERS = {"hybrid": "qwen3_coder", "dense": "hermes"}  # those of the models that they stand for


def _server(name: str, canary: Canary, preset: str, context: int, speculation: str | None, *flags: str) -> ServerSpec:
    flags += f"--kv-cache-dtype=turboquant_{preset}", f"--max-model-len={context}", "--max-num-batched-tokens=8192"
    flags += (f"--max-num-seqs={CANARY_REQUESTS if canary.width else CROWDED_REQUESTS}",)
    if speculation:
        config = {"method": speculation, "num_speculative_tokens": DRAFTS, **_DRAFTER_FIELDS.get(speculation, {})}
        flags += "--speculative-config", json.dumps(config)
    recipe = VLLM.on_canary(Recipe(name, VLLM, canary).with_flags(*flags))
    if canary.kind in _TOOL_PARSERS and not canary.width:
        recipe = recipe.with_flags(AUTO_TOOLS, TOOL_PARSER, _TOOL_PARSERS[canary.kind], REASONING_PARSER, "qwen3")
    return ServerSpec.of(recipe, name)


def canary_server(kind: Kind, preset: str, context: int, speculation: str | None = None, label: str = "") -> ServerSpec:
    """Return a server with the build's own graph mode, scheduling and prefix caching, which is what users get."""
    name = "+".join(filter(None, [kind, preset, speculation, label]))
    flags = [SKIP_LAYERS, "sliding_window"] if kind == "gemma4" else []  # TurboQuant need not have a window
    flags += [f"--worker-cls={SMALL_CACHE_WORKER}"] if kind == "hybrid" else []  # the others have a fixed cache
    if kind == "dense" and not speculation:  # it is first come, first served, until traffic gives priorities
        flags.append("--scheduling-policy=priority")
    spec = _server(name, CANARIES[kind], preset, context, speculation, *flags)
    is_usual = kind in ("hybrid", "dense") and speculation not in ("dflash", "dflash2")
    features = spec.features if is_usual and kind == "hybrid" else spec.features - {Need.TIMING}
    return replace(spec, features=features, slow=not is_usual or preset != DEFAULT_PRESET or bool(label))


def offloading_server() -> ServerSpec:
    """Return a server that keeps evicted blocks in the host's memory. That matters only under traffic."""
    name = f"dense+{DEFAULT_PRESET}+offloading"
    spec = _server(name, CANARIES["dense"], DEFAULT_PRESET, 16384, None, SMALL_OFFLOADING)
    return replace(spec, features=spec.features - {Need.TIMING}, slow=True, only_for=Need.TRAFFIC)


def _with_small_chunks(spec: ServerSpec) -> ServerSpec:
    """Let short prompts take several steps, since an emulated server is too slow for many long ones."""
    recipe = spec.recipe.with_flags("--max-num-batched-tokens=512")
    control = spec.control and _with_small_chunks(spec.control)
    return replace(spec, source=recipe, settings=recipe.settings, control=control)


def built_in_without_a_gpu(servers: list[ServerSpec], arch: int) -> list[ServerSpec]:
    """Return the same servers, emulated. Two run by default, which between them have each kind of layer and step."""
    usual = (f"hybrid+{DEFAULT_PRESET}+mtp", f"dense+{DEFAULT_PRESET}")
    emulated = [(_with_small_chunks(one) if one.name == usual[1] else one).without_a_gpu(arch) for one in servers]
    return [replace(one, slow=one.name not in usual) if Need.TRAFFIC in one.meets else one for one in emulated]


def ballast_server(width: int, speculation: str | None = None) -> ServerSpec:
    """Return a server of the canary with Qwen3.6-27B's proportions. It reaches a long context again by a prefix hit."""
    name = "+".join(filter(None, ["ballast", DEFAULT_PRESET, speculation]))
    canary = replace(Canary.like("qwen3.6-27b"), width=width)
    spec = _server(name, canary, DEFAULT_PRESET, BALLAST_CONTEXT, speculation, "--enable-prefix-caching")
    return replace(spec, slow=True, only_for=Need.BALLAST)  # it takes minutes for what another does in seconds


def ballast_width(gpu: Gpu | None) -> int:
    """Return the largest width with which the hungriest server, the control of the one that speculates, fits."""
    for width in ballast.WIDTHS:
        control = ballast_server(width, "mtp").control
        assert control
        needed = VLLM.canary_bytes(control.recipe)
        if gpu is None or needed <= USABLE * gpu.total_bytes:
            break
    return width


def built_in_servers(*, real: bool, gpu: Gpu | None = None) -> list[ServerSpec]:
    """Return the servers, with the timed ones last. The reference's stand-ins have no speculation, and suit a CPU."""
    kinds: list[Kind] = ["hybrid", "dense"]
    if not real:
        return [canary_server(kind, preset, 2400) for preset in PRESETS for kind in kinds]
    rows: list[tuple[Kind, str | None]] = [("dense", None), ("dense", "ngram"), ("hybrid", "mtp"), ("hybrid", None)]
    usual = [canary_server(kind, preset, 16384, speculation) for preset in PRESETS for kind, speculation in rows]
    long = [canary_server(kind, preset, 140_000, label="128k") for preset in PRESETS for kind in kinds]
    rows = [("nemotron-h", None), ("gemma4", None), ("gemma4", "mtp"), ("hybrid", "dflash"), ("hybrid", "dflash2")]
    families = [canary_server(kind, DEFAULT_PRESET, 16384, speculation) for kind, speculation in rows]
    width = ballast_width(gpu)
    return [*usual, *long, *families, offloading_server(), ballast_server(width), ballast_server(width, "mtp")]
