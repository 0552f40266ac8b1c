"""Stopgaps for vLLM's TurboQuant backend, which are no patches of ours."""

from tqconf.spec.patches import Edit

BACKEND = "v1/attention/backends/turboquant_attn.py"

# What Genesis P65 does: no full graphs under speculation.
NO_VERIFY_GRAPHS = Edit(BACKEND, "AttentionCGSupport.UNIFORM_BATCH", "AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE")

_BUILDER_READY = "        self._init_reorder_batch_threshold(1, supports_spec_as_decode=False)\n"
WORKSPACE_RESERVED = Edit(
    BACKEND,
    _BUILDER_READY,
    _BUILDER_READY + "        current_workspace_manager().get_simultaneous(((2**24,), torch.uint8))\n",
)
