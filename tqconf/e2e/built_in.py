"""The servers of a run that has no recipe and no running server: vLLM on each canary, with each preset."""

import json
from dataclasses import replace

from reference_kernels.formats import DEFAULT_PRESET, PRESETS
from tqconf.canaries import CANARIES, Kind
from tqconf.servers.engines.base import Recipe
from tqconf.servers.engines.vllm import CANARY_REQUESTS, VLLM
from tqconf.servers.server_spec import ServerSpec
from tqconf.spec.needs import Need

DRAFTS = 3


def canary_server(kind: Kind, preset: str, context: int, speculation: str | None = None, label: str = "") -> ServerSpec:
    """Return a server with the build's own graph mode, scheduling and prefix caching, which is what users get."""
    name = "+".join(filter(None, [kind, preset, speculation, label]))
    flags = [f"--kv-cache-dtype=turboquant_{preset}", f"--max-model-len={context}", "--max-num-batched-tokens=8192"]
    flags.append(f"--max-num-seqs={CANARY_REQUESTS}")
    if speculation:
        lookup = {"prompt_lookup_max": 3, "prompt_lookup_min": 1} if speculation == "ngram" else {}
        config = {"method": speculation, "num_speculative_tokens": DRAFTS, **lookup}
        flags += ["--speculative-config", json.dumps(config)]
    spec = ServerSpec.of(VLLM.on_canary(Recipe(name, VLLM, CANARIES[kind]).with_flags(*flags)), name)
    features = spec.features if kind == "hybrid" else spec.features - {Need.TIMING}
    return replace(spec, features=features, slow=preset != DEFAULT_PRESET or bool(label))


def built_in_servers(*, real: bool) -> list[ServerSpec]:
    """Return the servers, with the timed ones last. The reference's stand-ins have no speculation, and suit a CPU."""
    kinds: list[Kind] = ["hybrid", "dense"]
    if not real:
        return [canary_server(kind, preset, 2400) for preset in PRESETS for kind in kinds]
    rows: list[tuple[Kind, str | None]] = [("dense", None), ("dense", "ngram"), ("hybrid", "mtp"), ("hybrid", None)]
    usual = [canary_server(kind, preset, 16384, speculation) for preset in PRESETS for kind, speculation in rows]
    return usual + [canary_server(kind, preset, 140_000, label="128k") for preset in PRESETS for kind in kinds]
