"""Serve the canary with ballast on stock vLLM, unquantized and with the reference backend, and time them in turn.

The three servers need 75 GiB of the GPU's memory to be up at once. Every timed token is checked.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from reference_backend import SWITCH
from tqconf.canaries.tasks import copy_task
from tqconf.e2e.built_in import BALLAST_CONTEXT, ballast_server, ballast_width
from tqconf.e2e.copying import assert_copies
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.machine.gpus import choose_gpus, lock_gpu
from tqconf.outcomes.errors import HarnessError, Violation
from tqconf.servers.booting import TimeLimits
from tqconf.servers.launcher import Launcher
from tqconf.servers.memory_budget import MemoryBudget
from tqconf.servers.pool import DEFAULT_SECONDS, ServerPool
from tqconf.servers.server_spec import ServerSpec
from tqconf.speed.ballast_workloads import DEPTHS, DecodingAtDepth


def server_specs(width: int) -> list[ServerSpec]:
    stock = ballast_server(width)
    assert stock.control
    rows = [("stock", stock, "0"), ("unquantized", stock.control, "0"), ("backend", stock, "1")]
    return [
        replace(ServerSpec.of(replace(spec.recipe, name=name, environment=((SWITCH, switch),)), name), control=None)
        for name, spec, switch in rows
    ]


def decode_speed(served: ServerUnderTest, depth: str, run: int) -> float:
    return DecodingAtDepth(depth, 1).run(served, BALLAST_CONTEXT, [run]).rate


def first_token_seconds(served: ServerUnderTest, depth: str, run: int) -> float:
    (reply,) = assert_copies(served, copy_task(DEPTHS[depth], 1, run))
    return reply.first_seconds


def print_row(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_figures(title: str, servers: Sequence[ServerUnderTest], runs: int) -> None:
    """Print a table with a column for each server. A long prompt takes seconds, so it gets one run."""
    figures = [
        ("Tokens/s, shallow", decode_speed, "shallow", runs),
        ("Tokens/s, 32K", decode_speed, "32K", runs),
        ("Seconds to the first token, 100K", first_token_seconds, "100K", 1),
        ("Tokens/s, 100K", decode_speed, "100K", runs),
    ]
    for served in servers:
        decode_speed(served, "shallow", -1)
    print_row([title, *(served.spec.name for served in servers)])
    print_row(["---"] * (1 + len(servers)))
    for figure, measure, depth, count in figures:
        rounds = [[measure(served, depth, run) for served in servers] for run in range(count)]
        print_row([figure, *(f"{median(column):.3g}" for column in zip(*rounds, strict=True))])


def benchmark(logs: Path, runs: int) -> None:
    if not (gpus := choose_gpus("auto", None)):
        raise HarnessError("serving with vLLM needs a GPU")
    specs = server_specs(ballast_width(gpus[0]))
    say = partial(print, file=sys.stderr)
    pool = ServerPool(Launcher(gpus[0]), MemoryBudget.now(gpus[0]), specs, logs, TimeLimits(DEFAULT_SECONDS), say)
    with closing(pool), lock_gpu(gpus[0], exclusive=True):
        print_figures(gpus[0].name, [ServerUnderTest(pool, spec) for spec in specs], runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="of which the median counts")
    try:
        benchmark(Path(tempfile.mkdtemp(prefix="tqconf-logs-")), parser.parse_args().runs)
    except (HarnessError, Violation) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
