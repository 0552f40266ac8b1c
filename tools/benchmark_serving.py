"""Serve the hybrid canary with the reference backend and with stock vLLM's correct settings, and time them in turn."""

import json
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import median

from reference_backend import SWITCH
from tqconf.canaries import CANARIES
from tqconf.outcomes import HarnessError, Violation
from tqconf.recipes.vllm import VllmRecipe
from tqconf.serving.launching import Launcher
from tqconf.serving.pool import DEFAULT_SECONDS, ServerPool
from tqconf.serving.served import Served
from tqconf.serving.setups import DRAFTS, Setup
from tqconf.serving.timing import WARM_UPS, checked_run, decode_rate
from tqconf.target import choose_cards

PROMPT, ANSWER, RUNS = 32768, 256, 7
MTP = "--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": DRAFTS})
WORKAROUND = "--compilation-config", json.dumps({"cudagraph_mode": "PIECEWISE"}), "--no-async-scheduling"


def setup(name: str, backend: bool, *flags: str) -> Setup:
    recipe = VllmRecipe(name, CANARIES["hybrid"]).with_flags(
        "--kv-cache-dtype=turboquant_4bit_nc", "--max-model-len=34000", "--max-num-batched-tokens=8192", *flags
    )
    return Setup.of(replace(recipe.on_canary(), environment=((SWITCH, str(int(backend))),)), name)


def benchmark(logs: Path) -> None:
    if not (cards := choose_cards("auto", None)):
        raise HarnessError("serving with vLLM needs a GPU")
    setups = [
        setup("stock", False),
        setup("stock+mtp+piecewise+no-async", False, *MTP, *WORKAROUND),
        setup("backend", True),
        setup("backend+mtp", True, *MTP),
    ]
    pool = ServerPool(Launcher(cards[0]), setups, logs, DEFAULT_SECONDS, lambda line: print(line, file=sys.stderr))
    with closing(pool), cards[0].turn(alone=True):
        rounds = [
            [checked_run(Served(pool, one), PROMPT, ANSWER, [run])[0] for one in setups]
            for run in range(WARM_UPS + RUNS)
        ]
    print(f"{cards[0].name}, a prompt of {PROMPT} tokens\n\n| Server | Tokens/s | First token, ms |\n|---|---|---|")
    for one, replies in zip(setups, zip(*rounds[WARM_UPS:], strict=True), strict=True):
        speed, first = median(decode_rate([reply]) for reply in replies), median(r.first_seconds for r in replies)
        print(f"| {one.name} | {speed:.0f} | {1e3 * first:.0f} |")


if __name__ == "__main__":
    try:
        benchmark(Path(tempfile.mkdtemp(prefix="tqconf-logs-")))
    except (HarnessError, Violation) as error:
        sys.exit(f"error: {error}")
