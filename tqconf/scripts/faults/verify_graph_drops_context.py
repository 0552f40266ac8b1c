"""TurboQuant: a full CUDA graph replays a verify step as if the request had no context.

The runner captures on a dummy batch whose requests have nothing cached. The backend declares that it supports such
graphs, but picks its first-chunk path from lengths on the host, so the graph holds no kernel that reads the cache.
"""

import torch
from vllm.config import CUDAGraphMode

from tqconf.scripts.parts.layer import OneLayer
from tqconf.scripts.parts.positions import positions_seen
from tqconf.scripts.parts.refusal import unless_refused
from tqconf.scripts.parts.speculation import speculating_config
from tqconf.scripts.parts.verdict import control, judge


def test_replayed_verify_step_reads_the_cached_context() -> None:
    if speculating_config("auto").compilation_config.cudagraph_mode.decode_mode() != CUDAGraphMode.FULL:
        raise RuntimeError("full CUDA graphs are off with an unquantized cache too")
    layer = unless_refused(lambda: OneLayer(speculating_config("turboquant_4bit_nc")))
    if layer is None:
        return
    verify = range(24, 28)
    support = layer.builder.get_cudagraph_support(layer.config, layer.spec)
    mode = layer.config.compilation_config.resolve_cudagraph_mode_and_sizes(support, "TurboQuant", len(verify))
    if mode.decode_mode() != CUDAGraphMode.FULL:
        layer.step(range(24))
        judge(positions_seen(f"A verify step, which {mode.name} does not capture", layer.step(verify), verify))
        return

    dummy = layer.batch(range(len(verify)))
    dummy.slot_mapping.fill_(-1)
    dummy.is_prefilling.fill_(False)
    dummy.max_seq_len = layer.config.model_config.max_model_len
    layer.forward(layer.builder.build_for_cudagraph_capture(dummy), len(verify))  # warm up
    metadata = layer.builder.build_for_cudagraph_capture(dummy)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = layer.forward(metadata, len(verify))

    layer.step(range(24))
    layer.builder.build(0, layer.batch(verify))
    graph.replay()
    replayed = positions_seen(f"The same step, replayed under {mode.name}", output, verify)
    control(positions_seen("A verify step after 24 tokens, run eagerly", layer.step(verify), verify))
    judge(replayed)
