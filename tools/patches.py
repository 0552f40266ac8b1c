"""vLLM 0.35.0 with its silent faults mended in the plainest way, so that they cannot hide a planted one."""

from tools.planting import Edit

BACKEND = "v1/attention/backends/turboquant_attn.py"

# What Genesis P65 does: no full graphs under speculation.
NO_VERIFY_GRAPHS = Edit(BACKEND, "AttentionCGSupport.UNIFORM_BATCH", "AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE")
LENGTHS_FROM_THE_DEVICE = Edit(BACKEND, "seq_lens_cpu=cam.seq_lens_cpu_upper_bound", "seq_lens_cpu=None")
_FIRST_CHUNKS = "attn_metadata.max_query_len == attn_metadata.max_seq_len"
SHORTCUT_ONLY_FOR_ONE = Edit(BACKEND, _FIRST_CHUNKS, f"{_FIRST_CHUNKS} and len(attn_metadata.seq_lens) == 1")
NO_PADDING_OF_FIRST_TOKENS = Edit(
    "v1/core/sched/scheduler.py", "(scheduled_running_reqs or num_computed_tokens > 0)", "num_computed_tokens > 0"
)

PATCHES = (NO_VERIFY_GRAPHS, LENGTHS_FROM_THE_DEVICE, SHORTCUT_ONLY_FOR_ONE, NO_PADDING_OF_FIRST_TOKENS)
