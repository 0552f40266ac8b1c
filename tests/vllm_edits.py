"""Repairs of vLLM's TurboQuant backend, as green controls for the cases that it fails."""

from tools.patches import BACKEND
from tools.planting import Edit

# Each token of a short batch becomes a decode row, with its request and length found on the device.
VERIFY_FROM_DEVICE_LENGTHS = Edit(
    BACKEND,
    "        if not attn_metadata.is_prefill:\n",
    """\
        if 1 < attn_metadata.max_query_len <= 8:
            starts = attn_metadata.query_start_loc
            token = torch.arange(N, device=device)
            request = (token[:, None] >= starts[None, 1:-1]).sum(dim=1)
            later = starts[request + 1] - 1 - token
            lengths = torch.where(later >= 0, attn_metadata.seq_lens[request] - later, 1).clamp(min=1)
            rows = replace(attn_metadata, seq_lens=lengths.int(), block_table=attn_metadata.block_table[request])
            attn_out = self._decode_attention(q, kv_cache, rows, Pi, centroids, PiT, layer)
        elif not attn_metadata.is_prefill:
""",
)

_BUILDER_READY = "        self._init_reorder_batch_threshold(1, supports_spec_as_decode=False)\n"
WORKSPACE_RESERVED = Edit(
    BACKEND,
    _BUILDER_READY,
    _BUILDER_READY + "        current_workspace_manager().get_simultaneous(((2**24,), torch.uint8))\n",
)
