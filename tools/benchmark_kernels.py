"""Time the reference kernels, the installed vLLM's and PyTorch's bfloat16 attention side by side, on a GPU.

Each operation is checked against the oracle, captured whole in a CUDA graph, and replayed in turn with its rivals.
The L2 cache is emptied before each replay, and the median counts. Prefills take turns too, but run without a graph, as
they do in a server.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import geometric_mean, median
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from reference_kernels import oracle
from reference_kernels.decode import SPLIT_TOKENS, PagedAttention, Requests, workspace_floats
from reference_kernels.formats import PRESETS
from reference_kernels.plan import plan_prefill
from reference_kernels.prefill import MixedAttention, Step, scratch_floats
from reference_kernels.store import store
from tqconf.attention.checks.output import deviation, expect
from tqconf.attention.checks.slots import assert_stored
from tqconf.attention.device import LARGE_BUFFER_FLOATS, copy_rate
from tqconf.machine.gpus import choose_gpus
from tqconf.outcomes.errors import HarnessError, Violation
from tqconf.spec.attention import Layer
from tqconf.spec.target import Target
from tqconf.subjects import load_subject

GPU, ROUNDS, DRAFTS = torch.device("cuda"), 25, (0, 3, 7, 15)
BF16, OURS, VLLM = "bf16", "reference", "vLLM"


class Shape(NamedTuple):
    requests: int
    length: int
    query_heads: int
    kv_heads: int
    head_size: int

    def __str__(self) -> str:
        return ", ".join(map(str, self))


LONG = [
    Shape(1, 32768, 24, 4, 256),
    Shape(1, 131072, 24, 4, 256),
    Shape(16, 8192, 24, 4, 256),
    Shape(16, 8192, 32, 8, 128),
]
SHORT = [Shape(1, 512, 24, 4, 256), Shape(16, 512, 32, 8, 128)]
PREFILL_ROUNDS = 15
PREFILLS = [(8192, 8192), (8192, 32768), (8192, 98304), (512, 102400), (256, 102400)]  # a chunk, and where it ends


def step_name(kernels: str, drafts: int) -> str:
    return f"{kernels}, {drafts} drafts" if drafts else kernels


def interleaved(works: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Microseconds for each. The L2 cache is emptied by reading, since writing would leave it lines to write back."""
    graphs, events, filler = {}, defaultdict(list), torch.zeros(LARGE_BUFFER_FLOATS, device=GPU)
    for name, work in works.items():
        graphs[name] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[name]):
            work()
    for _ in range(ROUNDS):
        for name, graph in graphs.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            filler.sum()
            start.record()
            graph.replay()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {name: 1e3 * median(start.elapsed_time(end) for start, end in pairs) for name, pairs in events.items()}


def interleaved_eagerly(works: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Return the microseconds that each takes on an idle GPU, so with the host's time to launch it."""
    times = defaultdict(list)
    for _ in range(PREFILL_ROUNDS):
        for name, work in works.items():
            torch.cuda.synchronize()
            start = perf_counter()
            work()
            torch.cuda.synchronize()
            times[name].append(perf_counter() - start)
    return {name: 1e6 * median(seconds) for name, seconds in times.items()}


class Problem:
    """Gaussian keys and values, and their cache in shuffled pages."""

    def __init__(self, preset: str, shape: Shape) -> None:
        from tqconf.subjects.vllm.attention import VllmKernels

        self.shape = shape
        self.layer = Layer(preset, shape.head_size, shape.query_heads, shape.kv_heads, dtype=torch.bfloat16, splits=32)
        self.vllm, page = VllmKernels(self.layer, GPU), self.layer.page_size
        tokens = shape.requests * shape.length
        self.keys, self.values = self._normal(tokens, shape.kv_heads), self._normal(tokens, shape.kv_heads)
        self.table = torch.randperm(tokens // page, dtype=torch.int32, device=GPU).view(shape.requests, -1)
        self.lengths = self.table.new_full((shape.requests,), shape.length)
        self.slots = (self.table.view(-1, 1) * page + torch.arange(page, device=GPU)).flatten()
        self.cache = self.keys.new_zeros(
            (tokens // page, page, shape.kv_heads, self.layer.format.size), dtype=torch.uint8
        )

    def _normal(self, tokens: int, heads: int) -> Tensor:
        return torch.randn(tokens, heads, self.shape.head_size, dtype=self.layer.dtype, device=GPU)

    def _stored(self, tokens: int) -> Tensor:
        return self.cache.flatten(0, 1)[self.slots[-tokens:]]

    def _check(self, name: str, queries: Tensor, out: Tensor, context: tuple[Tensor, Tensor]) -> None:
        """The last request, in one query head of each group."""
        count, group = len(queries) // self.shape.requests, self.shape.query_heads // self.shape.kv_heads
        expected = expect(queries[-count:, ::group], *context, replace(self.layer, query_heads=self.shape.kv_heads))
        deviation(out[-count:, ::group], expected).check(hint=f"{name} at {self.shape}")

    def stores(self) -> dict[str, Callable[[], object]]:
        arguments, fmt = (self.keys, self.values, self.cache, self.slots), self.layer.format
        works: dict[str, Callable[[], object]] = {
            VLLM: lambda: self.vllm.store(*arguments),
            OURS: lambda: store(*arguments, fmt),
        }
        for work in works.values():
            self.cache.zero_()
            work()
            assert_stored(self._stored(512), self.keys[-512:], self.values[-512:], fmt)
        return works

    def _reference(self, step: Step, out: Tensor) -> Callable[[], object]:
        shape, tokens = self.shape, len(step.queries)
        attention = MixedAttention(PagedAttention(self.layer.format, self.layer.scoring, GPU))
        starts = list(range(0, tokens + 1, tokens // shape.requests))
        requests = Requests(self.table.new_tensor(starts), self.lengths, self.table, starts[1])
        plan = plan_prefill(starts, self.lengths.tolist())
        floats = workspace_floats(max(tokens, SPLIT_TOKENS), shape.query_heads, shape.head_size, 1)
        workspace = torch.empty(floats + scratch_floats(shape.kv_heads, shape.head_size), device=GPU)
        return lambda: attention(step, self.cache, requests, plan, workspace, out)

    def _unquantized(self, queries: Tensor) -> Callable[[], Tensor]:
        """Its best case: a group's heads and the step's tokens are the rows of one product, and there is no mask."""
        shape = self.shape
        keys, values = (x.unflatten(0, (shape.requests, -1)).transpose(1, 2) for x in (self.keys, self.values))
        grouped = queries.unflatten(0, (shape.requests, -1)).unflatten(2, (shape.kv_heads, -1))
        rows = grouped.transpose(1, 2).flatten(2, 3)

        def attend() -> Tensor:
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # PyTorch's own choice may not split the context
                return scaled_dot_product_attention(rows, keys, values)

        last_token = attend()[:, :, -grouped.shape[3] :].flatten(1, 2)
        context = self.keys[-shape.length :], self.values[-shape.length :]
        self._check(BF16, grouped[:, -1].flatten(1, 2), last_token, context)
        return attend

    def steps(self) -> dict[str, Callable[[], object]]:
        """Return vLLM's decode, and a step with each number of drafts for the reference and for bfloat16."""
        shape, works = self.shape, dict[str, Callable[[], object]]()
        store(self.keys, self.values, self.cache, self.slots, self.layer.format)
        context = oracle.decode(self._stored(shape.length), self.layer.format)
        for drafts in DRAFTS:
            queries = self._normal((1 + drafts) * shape.requests, shape.query_heads)
            out = torch.empty_like(queries)
            own = {step_name(OURS, drafts): self._reference(Step(queries), out)}
            if drafts == 0:
                own[VLLM] = self.vllm.planned_decode(queries, self.cache, self.table, self.lengths, out)
            for name, work in own.items():
                out.zero_()
                work()
                self._check(name, queries, out, context)
            works |= own | {step_name(BF16, drafts): self._unquantized(queries)}
        return works

    def prefills(self, chunk: int) -> dict[str, Callable[[], object]]:
        """Return the attention of one request's last tokens, which includes dequantizing the earlier ones."""
        shape, group = self.shape, self.shape.query_heads // self.shape.kv_heads
        store(self.keys, self.values, self.cache, self.slots, self.layer.format)
        queries = self._normal(chunk, shape.query_heads)
        new, out = (queries, self.keys[-chunk:], self.values[-chunk:]), torch.empty_like(queries)
        works: dict[str, Callable[[], object]] = {
            VLLM: self.vllm.planned_step(new, self.cache, self.table, self.lengths, out),
            OURS: self._reference(Step(*new), out),
        }

        keys, values = oracle.decode(self._stored(shape.length), self.layer.format)
        keys[-chunk:], values[-chunk:] = new[1:]  # a chunk attends to its own keys and values unquantized
        sample = torch.linspace(0, chunk - 1, 32, device=GPU).long()  # and one query head of each group
        layer = replace(self.layer, query_heads=shape.kv_heads)
        expected = expect(queries[sample, ::group], keys, values, layer, positions=shape.length - chunk + sample)
        for name, work in works.items():
            out.zero_()
            work()
            deviation(out[sample, ::group], expected).check(hint=f"the prefill of {name} at {shape}")
        return works


@dataclass(frozen=True)
class Row:
    preset: str
    shape: Shape
    times: dict[str, float]  # in microseconds
    bytes: int  # that the quantized kernels must move

    def cells(self, copy: float) -> list[str]:
        rates = [self.bytes / self.times[name] * 1e6 for name in (VLLM, OURS)]
        times = (f"{time:.1f}" for time in self.times.values())
        return [self.preset, str(self.shape), *times, *(f"{rate / 1e9:.0f} ({rate / copy:.0%})" for rate in rates)]


def print_table(title: str, rows: list[Row], copy: float) -> None:
    header = [title, "Shape", *(f"{name}, µs" for name in rows[0].times), f"{VLLM}, GB/s", f"{OURS}, GB/s"]
    for cells in (header, ["---"] * len(header), *(row.cells(copy) for row in rows)):
        print(f"| {' | '.join(cells)} |")
    print()


def print_prefills(presets: list[str]) -> None:
    print(f"| Prefill | Chunk | Shape | {VLLM}, ms | {OURS}, ms | {VLLM} over {OURS} |")
    print("| --- | --- | --- | --- | --- | --- |")
    for preset in presets:
        for chunk, length in PREFILLS:
            shape = LONG[0]._replace(length=length)
            times = interleaved_eagerly(Problem(preset, shape).prefills(chunk))
            stock, ours = times[VLLM] / 1e3, times[OURS] / 1e3
            print(f"| {preset} | {chunk} | {shape} | {stock:.2f} | {ours:.2f} | {stock / ours:.2f} |", flush=True)
    print()


def print_speedups(preset: str, rows: list[Row]) -> None:
    pairs = {VLLM: OURS} | {step_name(BF16, drafts): step_name(OURS, drafts) for drafts in DRAFTS}
    for rival, ours in pairs.items():
        speedups = [row.times[rival] / row.times[ours] for row in rows]
        each = ", ".join(f"{speedup:.2f}" for speedup in speedups)
        print(f"- {preset}, speed over {rival} in the long contexts: {each}; mean {geometric_mean(speedups):.2f}")


def draw(rows: list[Row], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for place, name in enumerate((VLLM, BF16, step_name(OURS, 3), OURS)):
        across = [at + (place - 1.5) / 5 for at in range(len(rows))]
        axes.bar_label(axes.bar(across, [row.times[name] for row in rows], 0.2, label=name), fmt="%.0f")
    axes.set_xticks(range(len(rows)), [str(row.shape) for row in rows])
    axes.set(xlabel="requests, context, query heads, KV heads, head size", ylabel="microseconds")
    axes.set_title(f"Decode attention, {rows[0].preset}, {torch.cuda.get_device_name()}")
    axes.margins(y=0.1)
    axes.legend()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def benchmark(presets: list[str], plot: Path | None, *, only_prefill: bool) -> None:
    if not (gpus := choose_gpus("auto", None)):
        raise HarnessError("the benchmark needs a GPU")
    build = load_subject(Target("vllm", gpus[0].arch, gpus[0])).describe()
    torch.manual_seed(0)
    copy, decodes, stores = copy_rate(GPU), [], []
    print(f"{gpus[0].name}, vLLM {build['version']}, torch {torch.__version__}; copy rate {copy / 1e9:.0f} GB/s\n")
    print_prefills(presets)
    if only_prefill:
        return
    for preset in presets:
        for shape in LONG + SHORT:
            problem = Problem(preset, shape)
            decodes.append(Row(preset, shape, interleaved(problem.steps()), problem.cache.nbytes))
            if shape == LONG[1]:
                moved = 2 * problem.keys.nbytes + problem.cache.nbytes
                stores.append(Row(preset, shape, interleaved(problem.stores()), moved))
    print_table("Decode", decodes, copy)
    print_table("Store", stores, copy)
    long = {preset: [row for row in decodes if row.preset == preset and row.shape in LONG] for preset in presets}
    for preset, rows in long.items():
        print_speedups(preset, rows)
    if plot:
        draw(long.get("4bit_nc", long[presets[0]]), plot)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--presets", nargs="+", choices=PRESETS, default=list(PRESETS))
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--only-prefill", action="store_true", help="leave out decode and store")
    either.add_argument("--plot", type=Path, metavar="FILE", help="also draw the decode times, with matplotlib")
    options = parser.parse_args()
    try:
        benchmark(options.presets, options.plot, only_prefill=options.only_prefill)
    except (HarnessError, Violation) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
