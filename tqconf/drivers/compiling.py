"""Make a subject launch each of its kernels, in a child process that compiles them and runs nothing."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tqconf.drivers.bench import Bench
from tqconf.drivers.cache import PagedCache, Placement
from tqconf.drivers.runner import Runner, Work
from tqconf.emulation.compiler import Resources, compiling
from tqconf.outcomes import Refused, Violation, subject_code
from tqconf.subjects.api import Deployment, Layer, Subject

CPU = torch.device("cpu")


def _run_chunks(subject: Subject, layer: Layer) -> None:
    """A backend may have more kernels for verify steps and long chunks."""
    deployment = Deployment(layer, speculation="ngram")
    with subject_code(configuring=True):
        backend = subject.backend(deployment)
    cache = PagedCache(layer, backend.slot_bytes, -(-deployment.max_context // layer.page_size), CPU, Placement())
    runner = Runner(backend, deployment, cache)
    for count in (deployment.decode_len, 160):
        qkv = torch.zeros(count, sum(runner.head_counts), layer.head_size, dtype=layer.dtype)
        runner.run([Work(cache.pages, 32, qkv, prefilling=count > deployment.decode_len)], host_slack=0, eager=True)


@contextmanager
def _until_a_card_is_needed() -> Iterator[None]:
    """A kernel in CUDA C++ cannot be launched here, which is no fault. The Triton kernels before it still count."""
    try:
        yield
    except Violation as violation:
        if "no CUDA-capable device" not in violation.message:
            raise


def compile_kernels(subject: Subject, layer: Layer) -> list[Resources]:
    """The hungriest variant of each Triton kernel."""
    bench = Bench(subject, layer, CPU, 0, Placement())
    with compiling() as compiled, _until_a_card_is_needed():
        slots = bench.store(bench.inputs.vectors(32), bench.inputs.vectors(32))
        bench.decode(bench.inputs.queries(1), [slots])
        if hasattr(subject, "backend"):
            _run_chunks(subject, layer)
    if not compiled:
        raise Refused("the subject launches no Triton kernel")
    return list({k.kernel: k for k in sorted(compiled, key=lambda k: (k.shared_bytes, k.registers))}.values())
