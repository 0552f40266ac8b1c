"""Stand in for vLLM's model runner, around one real attention layer."""

from itertools import accumulate
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.worker import workspace

LAYER = "model.layers.3.self_attn.attn"  # the first and last two layers are never quantized


class OneLayer:
    """vLLM's attention layer with its metadata builder and a cache, called as the model runner calls them.

    Position p has row p % head_dim of `queries`, `keys` and `values`. Values are one-hot, so a token's output is its
    attention weight for each position. Queries are zero, so those weights are equal.
    """

    def __init__(self, config: Any, **options: Any) -> None:
        self.config = config
        model = config.model_config.hf_text_config
        heads, kv_heads, head_dim = model.num_attention_heads, model.num_key_value_heads, model.head_dim
        device = torch.device(config.device_config.device_type)
        workspace.init_workspace_manager(device)
        with set_current_vllm_config(config):
            with set_default_torch_dtype(config.model_config.dtype), device:
                options |= {"cache_config": config.cache_config, "prefix": LAYER}
                self.attention = Attention(heads, head_dim, head_dim**-0.5, kv_heads, **options)
                self.queries = torch.zeros(head_dim, heads, head_dim)
                self.keys = torch.randn(head_dim, kv_heads, head_dim, generator=torch.Generator(device).manual_seed(0))
                self.values = torch.eye(head_dim)[:, None].repeat(1, kv_heads, 1)
            if not self.attention.kv_cache_dtype.startswith("turboquant"):
                raise NotImplementedError("vLLM does not use TurboQuant for this layer")
            backend = self.attention.get_attn_backend()
            self.spec = backend.customize_spec(self.attention.get_kv_cache_config(config).spec)
            self.builder = backend.get_builder_cls()(self.spec, [LAYER], config, device)

        requests, block_size = config.scheduler_config.max_num_seqs, self.spec.block_size
        blocks = requests * config.model_config.max_model_len // block_size
        pages = torch.zeros(1 + blocks, self.spec.page_size_bytes, dtype=torch.uint8, device=device)
        self.attention.kv_cache = pages.view(1 + blocks, block_size, kv_heads, -1).transpose(1, 2)
        # As in the runner, each batch is copied into the same buffers, which a CUDA graph can then read.
        self.block_table = torch.arange(1, 1 + blocks, dtype=torch.int32, device=device).view(requests, -1)
        self.starts = torch.zeros(requests + 1, dtype=torch.int32, device=device)
        self.seq_lens = torch.zeros(requests, dtype=torch.int32, device=device)
        self.positions = torch.zeros(config.model_config.max_model_len, dtype=torch.int64, device=device)
        self.slots = torch.zeros_like(self.positions)

    def batch(self, *requests: range, host_excess: int = 0) -> Any:
        """Load a batch. Each request brings a range of positions, and its blocks hold those before them."""
        positions = torch.tensor([position for request in requests for position in request])
        starts = torch.tensor([0, *accumulate(map(len, requests))], dtype=torch.int32)
        seq_lens = torch.tensor([request.stop for request in requests], dtype=torch.int32)
        first_slots = self.block_table[: len(requests), 0].cpu() * self.spec.block_size
        decode_len = 1 + self.config.num_speculative_tokens
        prefilling = torch.tensor([request.start == 0 or len(request) > decode_len for request in requests])
        upper_bounds = torch.where(prefilling, seq_lens, seq_lens + host_excess)
        self.positions[: len(positions)] = positions
        return CommonAttentionMetadata(
            query_start_loc=self.starts[: len(starts)].copy_(starts),
            query_start_loc_cpu=starts,
            seq_lens=self.seq_lens[: len(requests)].copy_(seq_lens),
            seq_lens_cpu_upper_bound=upper_bounds,
            num_reqs=len(requests),
            num_actual_tokens=len(positions),
            max_query_len=max(map(len, requests)),
            max_seq_len=int(upper_bounds.max()),
            block_table_tensor=self.block_table[: len(requests)],
            slot_mapping=self.slots[: len(positions)].copy_(first_slots.repeat_interleave(starts.diff()) + positions),
            is_prefilling=prefilling,
        )

    def forward(self, metadata: Any, tokens: int) -> torch.Tensor:
        """Store and attend. Return [tokens, heads, head_dim]."""
        rows = self.positions[:tokens] % len(self.values)
        inputs = [table[rows].flatten(1) for table in (self.queries, self.keys, self.values)]
        slots = {LAYER: self.slots[:tokens]}
        with set_forward_context({LAYER: metadata}, self.config, num_tokens=tokens, slot_mapping=slots):
            output: torch.Tensor = self.attention(*inputs)
        return output.view(tokens, *self.queries.shape[1:])

    def step(self, *requests: range, host_excess: int = 0) -> torch.Tensor:
        batch = self.batch(*requests, host_excess=host_excess)
        return self.forward(self.builder.build(0, batch), batch.num_actual_tokens)
