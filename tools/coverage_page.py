"""Write the last section of docs/requirements.md from the tables of the cases that it describes."""

from itertools import combinations, product

from suites.engine import test_axes as axes
from suites.engine import test_scale as scale
from tqconf.report.markdown import table

AXES = ("Preset", "Dtype", "Rank", "Runner")


def _spell(value: object) -> str:
    return str(value).removeprefix("torch.")


def _pairs() -> str:
    """Tabulate, for each two axes, the pairs of values that meet only on a GPU, and those that never do."""
    rows = [*axes.ON_ANY_DEVICE, *axes.ON_A_GPU]
    lines = []
    for first, second in combinations(range(len(AXES)), 2):
        values = (dict.fromkeys(row[axis] for row in rows) for axis in (first, second))
        pairs = list(product(*values))
        on_cpu, on_gpu = ({(row[first], row[second]) for row in part} for part in (axes.ON_ANY_DEVICE, rows))
        holes = [[pair for pair in pairs if pair not in met] for met in (on_cpu, on_gpu)]
        cells = [", ".join(f"{_spell(one)} with {_spell(other)}" for one, other in part) or "none" for part in holes]
        lines.append([f"{AXES[first]}, {AXES[second].lower()}", *cells])
    return table(["Axes", "Pairs not tested without a GPU", "Pairs not tested on a GPU"], lines)


def _sizes() -> str:
    rows = [
        [
            f"A context of {scale.CONTEXT:,} tokens",
            "Store, continuation, verify and decode",
            "Only the host code of the last chunk runs, for 1, 2 and 8 tensor-parallel ranks, to see whether the "
            f"workspace is large enough. A smaller case crosses a block of {scale.HYBRID_BLOCK:,} tokens.",
        ],
        [f"A chunk of {scale.CHUNK:,} tokens", "Store, first chunk and continuation", "Left out"],
        [f"{scale.REQUESTS} requests", "All paths", "Store and decode, with one head"],
    ]
    return table(["Size", "On a GPU, with Qwen3.6-27B's heads", "Without a GPU"], rows)


def coverage_section() -> str:
    parts = [
        "## Coverage",
        "An attention backend has five paths: store, a prompt's first chunk, a later chunk (continuation), a verify "
        "step and decode. Each case of `test_two_layers_on_each_path` takes two layers through all five, with one "
        "combination of preset, dtype, rank and runner.",
        "A rank is `whole` without tensor parallelism, `split` if it has KV heads of its own, and `shared` if it has a "
        "copy of another rank's. The runner either replays decode `graphs`, or has no graphs and a `locked` workspace. "
        "Only one rank runs, so no case covers what the ranks send to each other.",
        _pairs(),
        "The cases for the largest sizes need 12 GiB of GPU memory. They check every stored slot, and compare a sample "
        "of each large chunk's output with the oracle.",
        _sizes(),
        "The servers that the suite starts have a context of 16,384 tokens and take 8 requests at once. "
        "`-m slow` adds servers with a context of 128K.",
    ]
    return "\n\n".join(parts)
