"""Serve the hybrid canary with the reference backend and with stock vLLM's correct settings, and time them in turn."""

import json
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from reference_backend import SWITCH
from tqconf.core.errors import HarnessError, Violation
from tqconf.core.gpus import choose_gpus, lock_gpu
from tqconf.e2e.built_in import canary_server
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.e2e.timing import WARM_UPS, checked_run, decode_rate
from tqconf.servers.booting import TimeLimits
from tqconf.servers.launcher import Launcher
from tqconf.servers.pool import DEFAULT_SECONDS, ServerPool
from tqconf.servers.room import Room
from tqconf.servers.server_spec import ServerSpec

PROMPT, ANSWER, RUNS = 32768, 256, 7
WORKAROUND = "--compilation-config", json.dumps({"cudagraph_mode": "PIECEWISE"}), "--no-async-scheduling"


def server(name: str, *flags: str, backend: bool, speculation: str | None = None) -> ServerSpec:
    recipe = canary_server("hybrid", "4bit_nc", 34000, speculation).recipe.with_flags(*flags)
    return ServerSpec.of(replace(recipe, name=name, environment=((SWITCH, "1" if backend else "0"),)), name)


def benchmark(logs: Path) -> None:
    if not (gpus := choose_gpus("auto", None)):
        raise HarnessError("serving with vLLM needs a GPU")
    specs = [
        server("stock", backend=False),
        server("stock+mtp+piecewise+no-async", *WORKAROUND, backend=False, speculation="mtp"),
        server("backend", backend=True),
        server("backend+mtp", backend=True, speculation="mtp"),
    ]
    say = partial(print, file=sys.stderr)
    pool = ServerPool(Launcher(gpus[0]), Room.now(gpus[0]), specs, logs, TimeLimits(DEFAULT_SECONDS), say)
    with closing(pool), lock_gpu(gpus[0], exclusive=True):
        rounds = [
            [checked_run(ServerUnderTest(pool, spec), PROMPT, ANSWER, [run])[0] for spec in specs]
            for run in range(WARM_UPS + RUNS)
        ]
    print(f"{gpus[0].name}, a prompt of {PROMPT} tokens\n\n| Server | Tokens/s | First token, ms |\n|---|---|---|")
    for spec, replies in zip(specs, zip(*rounds[WARM_UPS:], strict=True), strict=True):
        speed = median(decode_rate([reply]) for reply in replies)
        first = median(reply.first_seconds for reply in replies)
        print(f"| {spec.name} | {speed:.0f} | {1e3 * first:.0f} |")


if __name__ == "__main__":
    try:
        benchmark(Path(tempfile.mkdtemp(prefix="tqconf-logs-")))
    except (HarnessError, Violation) as error:
        sys.exit(f"error: {error}")
