"""Require that the decode which the suite times on vLLM is the one that it checks, and never waits for the device."""

import torch

from tqconf.spec.target import Target
from tqconf.subjects import load_subject

subject = load_subject(Target("vllm", 120, None))

from tqconf.attention.cache import Placement  # noqa: E402
from tqconf.attention.kernel_driver import KernelDriver  # noqa: E402
from tqconf.emulation.graph import SimulatedGraph  # noqa: E402
from tqconf.spec.attention import Layer  # noqa: E402

driver = KernelDriver(subject, Layer(), torch.device("cpu"), 0, Placement())
stored = driver.assert_stores(driver.inputs.vectors(32), driver.inputs.vectors(32))
queries = driver.inputs.queries(1)
checked = driver.decode(queries, [stored])
table = torch.tensor([[0, 1]], dtype=torch.int32)
out = torch.zeros_like(queries)
buffers = [queries, stored.unflatten(0, (2, 16)), table, table.new_tensor([32]), out]

decode = driver.planned_decode(*buffers)
with SimulatedGraph(buffers).recording():
    decode()

assert torch.equal(out, checked)
