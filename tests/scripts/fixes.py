"""A fix of vLLM 0.35.0 for every fault that has a script, so that each script is also seen to exit with 0.

Unlike the patched build, this one keeps its full CUDA graphs, so the script for those has a right replay to judge.
"""

from tests.vllm_edits import VERIFY_FROM_DEVICE_LENGTHS
from tools.patches import BACKEND, LENGTHS_FROM_THE_DEVICE, NO_PADDING_OF_FIRST_TOKENS, SHORTCUT_ONLY_FOR_ONE
from tools.planting import Edit

STORE = "v1/attention/ops/triton_turboquant_store.py"
PLATFORM = "platforms/interface.py"
PLANNER = "v1/core/kv_cache_planning.py"
DECODE = "v1/attention/ops/triton_turboquant_decode.py"


def saturated(number):
    clamped = f"tl.minimum(tl.maximum({number}, -65504.0), 65504.0)"
    return Edit(STORE, f"{number}.to(tl.float16)", f"{clamped}.to(tl.float16)", everywhere=True)


_READS_AMPERE_KEY = "k_raw.to(tl.float8e4b15, bitcast=True).to(tl.float32)"
_FIRST_IN_CONSTRUCTOR = "        self.num_heads = num_heads\n"
_PROFILE_RUN = "        if attn_metadata is None:\n"
_ALIGNS_PAGES = "cls._align_heterogeneous_kv_block_size("
_PADS_THE_PAGE = "            ):\n                new_spec = replace(layer_spec, page_size_padded=max_page_size)\n"

FIXES = (
    VERIFY_FROM_DEVICE_LENGTHS,
    LENGTHS_FROM_THE_DEVICE,
    SHORTCUT_ONLY_FOR_ONE,
    NO_PADDING_OF_FIRST_TOKENS,
    # workspace-locked-unchunked
    Edit(BACKEND, "scheduler_config.enable_chunked_prefill\n", "True\n"),
    # ampere-key-clip
    Edit(STORE, "k_vals.to(tl.float8e4b15)", "(k_vals.to(tl.float32) / 16).to(tl.float16).to(tl.float8e4b15)"),
    Edit(DECODE, _READS_AMPERE_KEY, f"16 * {_READS_AMPERE_KEY}", everywhere=True),
    # fp16-metadata-overflow
    saturated("v_scale"),
    saturated("val_min"),
    saturated("tl.load(Norms_ptr + pid)"),
    # odd-head-size and head-size-512
    Edit(BACKEND, "return head_size > 0", "return head_size in (64, 128, 256)"),
    # softcap-alibi-ignored
    Edit(
        BACKEND,
        _FIRST_IN_CONSTRUCTOR,
        "        if alibi_slopes or logits_soft_cap:\n"
        '            raise NotImplementedError("TurboQuant has neither ALiBi nor a soft cap")\n'
        + _FIRST_IN_CONSTRUCTOR,
    ),
    # long-prefill-out-of-memory: the profile run takes the four copies that the longest context will
    Edit(BACKEND, _PROFILE_RUN, _PROFILE_RUN + "            key.new_empty(4, self._max_model_len, *key.shape[1:])\n"),
    # unquantized-layers-waste-cache: a page is one state, and a packed layer fills it with more tokens. This mends
    # the plan, and has not been served.
    Edit(PLATFORM, "lcm(tq_page, skip_page)", "skip_page"),
    Edit(PLATFORM, _ALIGNS_PAGES, f"model_config.is_hybrid or {_ALIGNS_PAGES}"),
    Edit(
        PLANNER,
        _PADS_THE_PAGE,
        _PADS_THE_PAGE
        + "                tokens = layer_spec.block_size * max_page_size // layer_page_size\n"
        + "                new_spec = replace(new_spec, block_size=tokens // 16 * 16)\n",
    ),
)
