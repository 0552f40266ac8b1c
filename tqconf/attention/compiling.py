"""Make a subject launch each of its kernels, in a child process that compiles them and runs nothing."""

import math

import torch

from tqconf.attention.batch_runner import BatchRunner, Work
from tqconf.attention.cache import PagedCache, Placement
from tqconf.attention.kernel_driver import KernelDriver
from tqconf.emulation.compiler import Resources, compiling
from tqconf.outcomes.blame import subject_code
from tqconf.outcomes.errors import NotApplicable, Violation
from tqconf.spec.attention import EngineConfig, Layer, Subject

CPU = torch.device("cpu")
CHUNKS = (8, 16, 32, 64, 128, 256)  # launchers choose kernels and tiles by a chunk's size, mostly in powers of two
CACHED = 32


def _run_batches(subject: Subject, layer: Layer) -> None:
    """Run verify steps, chunks and a mixed batch, for which a backend may have more kernels or other variants."""
    config = EngineConfig(layer, speculation="ngram")
    with subject_code(configuring=True):
        backend = subject.backend(config)
    pages = math.ceil(config.max_context / layer.page_size)
    cache = PagedCache(layer, backend.slot_bytes, config.max_requests * pages, CPU, Placement())
    runner = BatchRunner(backend, config, [cache])

    def work(count: int, cached: int = CACHED, request: int = 0) -> Work:
        qkv = torch.zeros(1, count, sum(runner.head_counts), layer.head_size, dtype=layer.dtype)
        blocks = cache.blocks[request * pages : (request + 1) * pages]
        return Work(blocks, cached, qkv, prefilling=count > config.decode_len)

    verify_steps = [work(config.decode_len, request=request) for request in range(config.max_requests)]
    chunks = [[work(count, cached)] for count in CHUNKS for cached in (0, CACHED)]
    mixed = [*verify_steps[1:], work(max(CHUNKS))]
    for batch in (verify_steps[:1], verify_steps, *chunks, mixed):
        runner.run(batch, host_slack=0, eager=True)


def compile_kernels(subject: Subject, layer: Layer) -> list[Resources]:
    """Compile each Triton kernel, and return the variant that needs the most shared memory."""
    driver = KernelDriver(subject, layer, CPU, seed=0, placement=Placement())
    with compiling() as compiled:
        try:
            slots = driver.store(driver.inputs.vectors(32), driver.inputs.vectors(32))
            driver.decode(driver.inputs.queries(1), [slots])
            if hasattr(subject, "backend"):
                _run_batches(subject, layer)
        except Violation as violation:
            # A kernel in CUDA C++ cannot be launched here, which is no fault. The Triton kernels before it still count.
            if "no CUDA-capable device" not in violation.message:
                raise
    if not compiled:
        raise NotApplicable("the subject launches no Triton kernel")
    compiled.sort(key=lambda variant: (variant.shared_bytes, variant.registers))
    return list({variant.kernel: variant for variant in compiled}.values())
