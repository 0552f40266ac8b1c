"""Run scripts on the CPU, with the suite's stand-ins for a GPU around them: python -m tests.scripts.emulated FILE...

The scripts share one process, since importing vLLM takes longer than most of them. Each one's exit code is printed.
"""

import runpy
import sys

from tqconf.spec.target import Target
from tqconf.subjects import load_subject


def emulate():
    load_subject(Target("vllm", 90, None))
    import torch

    import tqconf.subjects.vllm.config  # noqa: F401  (it keeps vLLM from inspecting a model in another process)
    from tqconf.emulation.graph import SimulatedGraph

    class Graph(SimulatedGraph):
        def __init__(self):
            super().__init__(device_tensors=[])

    class Stream:
        def __init__(self, *args, **kwargs):
            pass

    torch.cuda.Stream = torch.cuda.Event = torch.Event = Stream  # a model's layers make some, and use none
    torch.cuda.CUDAGraph = Graph
    torch.cuda.graph = SimulatedGraph.recording


if __name__ == "__main__":
    scripts = sys.argv[1:]  # loading the subject replaces sys.argv
    emulate()
    for script in scripts:
        try:
            runpy.run_path(script, run_name="__main__")
        except SystemExit as end:
            print(f"exit code {end.code}: {script}", flush=True)
