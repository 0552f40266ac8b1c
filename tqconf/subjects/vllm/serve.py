"""`vllm serve` on the canary, small enough to share a card."""

import json
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from tqconf.cards import GIB, Card
from tqconf.serving.pool import Launcher, ServerPool
from tqconf.serving.process import HOST
from tqconf.serving.settings import DRAFTS, ServerSettings
from tqconf.subjects import USER_ENVIRONMENT

SERVER_BYTES = 4 * GIB
CACHE_BYTES = 1 * GIB
MOST_SERVERS = 4


def _command(card: Card, model: Path, settings: ServerSettings, port: int) -> list[str]:
    """Graph mode, scheduling and prefix caching stay at the build's defaults, which is what users get."""
    flags: dict[str, object] = {
        "host": HOST,
        "port": port,
        "max-model-len": 16384,
        "max-num-seqs": 4,
        "max-num-batched-tokens": 8192,
        "kv-cache-memory-bytes": CACHE_BYTES,
        "gpu-memory-utilization": f"{SERVER_BYTES / card.total_bytes:.3f}",  # only its check for free memory matters
        "gdn-prefill-backend": "triton",  # the only one on the target cards; Hopper's default needs FlashInfer
    }
    if settings.preset:
        flags["kv-cache-dtype"] = f"turboquant_{settings.preset}"
    if settings.speculation:
        flags["speculative-config"] = json.dumps({"method": settings.speculation, "num_speculative_tokens": DRAFTS})
    serve = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model), "--language-model-only"]
    return serve + [part for name, value in flags.items() for part in (f"--{name}", str(value))]


def canary_servers(
    card: Card, model: Path, wanted: Sequence[ServerSettings], logs: Path, progress: Callable[[str], None]
) -> ServerPool:
    card.require_free(2 * SERVER_BYTES)
    environment = {name: value for name, value in USER_ENVIRONMENT.items() if name != "VLLM_API_KEY"}
    launcher = Launcher(
        command=partial(_command, card, model),
        environment={"VLLM_NO_USAGE_STATS": "1", **environment, **card.environment()},
        capacity=max(2, min(card.free_now() // SERVER_BYTES, MOST_SERVERS)),
        boot_ahead=not card.unified,  # several boots at once can freeze a machine with unified memory
    )
    return ServerPool(launcher, wanted, logs, progress)
