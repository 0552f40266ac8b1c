# Fixes that vLLM made since 0.20.0, taken out of 0.35.0 again. docs/faults.md has the release of each.

- subject: vllm
  layer: engine
  file: v1/core/kv_cache_planning.py
  changes:
    checkpoint-scheme-replaces-preset:
      file: model_executor/layers/attention/attention.py
      old: 'if kv_cache_scheme is not None and kv_cache_dtype == "auto":'
      new: 'if kv_cache_scheme is not None:'
      suspect: preset_wins
    fewer-drafts-fail-an-assertion:
      file: v1/core/single_type_kv_cache_manager.py
      old: "            # `num_required_blocks` might be less than"
      new: "            assert num_required_blocks >= len(req_blocks)\n            # `num_required_blocks` might be less than"
      suspect: block_edge
    state-not-padded-to-the-drafters-page:
      old: "elif isinstance(layer_spec, MambaSpec):\n            # MambaSpec's page size"
      new: "elif False:\n            # MambaSpec's page size"
      suspect: wider_drafter
    null-block-counted-as-usable:
      old: "avail_mem - _pool_bytes_per_block_from_builder(builder, vllm_config, groups)"
      new: "avail_mem"
      suspect: fills_the_context

- subject: vllm
  layer: e2e and not throughput
  patched: true
  gpu: true
  file: v1/worker/gpu/model_states/mamba_hybrid.py
  changes:
    one-token-prompt-reads-old-state:
      file: v1/attention/backends/gdn_attn.py
      old: "no_prior_state &= m.is_prefilling"
      new: "no_prior_state &= False"
      suspect: starts_with_no_state
    padded-prompt-tail-runs-as-prefill:
      shows: With an n-gram drafter, a prefix hit leaves one token of a prompt.
      old: "if input_batch.prefill_runs_as_decode_np is not None:"
      new: "if False:"
      suspect: prompt_tail
    step-without-drafts-reads-old-state:
      shows: An answer ends where the context does, so its last step has no drafts.
      file: v1/attention/backends/gdn_attn.py
      old: "if num_spec_decodes == 0:\n                num_spec_decodes = 0"
      new: "if num_decode_draft_tokens_cpu.clamp(min=0).sum() == 0:\n                num_spec_decodes = 0"
      suspect: no_room_for_drafts
    short-prompt-replays-a-decode-graph:
      file: v1/worker/utils.py
      old: "if decode_graph_eligible and is_uniform_query_len("
      new: "if is_uniform_query_len("
      suspect: starts_with_no_state
