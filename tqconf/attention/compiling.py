"""Make a subject launch each of its kernels, in a child process that compiles them and runs nothing."""

import math

import torch

from tqconf.attention.batch_runner import BatchRunner, Work
from tqconf.attention.cache import PagedCache, Placement
from tqconf.attention.kernel_driver import KernelDriver
from tqconf.core.blame import subject_code
from tqconf.core.errors import NotApplicable, Violation
from tqconf.emulation.compiler import Resources, compiling
from tqconf.spec.attention import EngineConfig, Layer, Subject

CPU = torch.device("cpu")


def _run_chunks(subject: Subject, layer: Layer) -> None:
    """Run a verify step and a long chunk, for which a backend may have more kernels."""
    config = EngineConfig(layer, speculation="ngram")
    with subject_code(configuring=True):
        backend = subject.backend(config)
    cache = PagedCache(layer, backend.slot_bytes, math.ceil(config.max_context / layer.page_size), CPU, Placement())
    runner = BatchRunner(backend, config, [cache])
    for count in (config.decode_len, 160):
        qkv = torch.zeros(1, count, sum(runner.head_counts), layer.head_size, dtype=layer.dtype)
        runner.run([Work(cache.blocks, 32, qkv, prefilling=count > config.decode_len)], host_slack=0, eager=True)


def compile_kernels(subject: Subject, layer: Layer) -> list[Resources]:
    """Compile each Triton kernel, and return the variant that needs the most shared memory."""
    driver = KernelDriver(subject, layer, CPU, seed=0, placement=Placement())
    with compiling() as compiled:
        try:
            slots = driver.store(driver.inputs.vectors(32), driver.inputs.vectors(32))
            driver.decode(driver.inputs.queries(1), [slots])
            if hasattr(subject, "backend"):
                _run_chunks(subject, layer)
        except Violation as violation:
            # A kernel in CUDA C++ cannot be launched here, which is no fault. The Triton kernels before it still count.
            if "no CUDA-capable device" not in violation.message:
                raise
    if not compiled:
        raise NotApplicable("the subject launches no Triton kernel")
    compiled.sort(key=lambda variant: (variant.shared_bytes, variant.registers))
    return list({variant.kernel: variant for variant in compiled}.values())
