# Faults of vLLM 0.35.0 that show only under load, or only with certain fields. Traffic finds them, also with no GPU.

- subject: vllm
  layer: e2e and not throughput
  patched: true
  suspect: traffic and mtp
  changes:
    token-lost-at-preemption:
      file: v1/core/sched/scheduler.py
      old: "if should_emit_output:\n                # Add"
      new: "if should_emit_output and (stopped or not output_is_stale):\n                # Add"
    cancelled-request-keeps-its-memory:
      file: v1/core/sched/scheduler.py
      old: "            self._free_request(request, delay_free_blocks=delay_free_blocks)\n"
      new: "            self._free_request(request, delay_free_blocks=request.num_output_tokens > 0)\n"
    evicted-prompt-still-found:
      file: v1/core/block_pool.py
      old: "        evicted_hashes = self._remove_cached_block_hashes(block)\n        if not evicted_hashes:\n            # The block doesn't"
      new: "        evicted_hashes = block.reset_hash()\n        if not evicted_hashes:\n            # The block doesn't"
    salt-ignored:
      file: v1/core/kv_cache_utils.py
      old: "lora_extra_keys + mm_extra_keys + cache_salt_keys + prompt_embeds_keys"
      new: "lora_extra_keys + mm_extra_keys + prompt_embeds_keys"
    answer-runs-past-a-stop-string:
      file: v1/engine/output_processor.py
      old: "                if stop_string:\n"
      new: "                if stop_string and len(new_token_ids) == 1:\n"
    shared-prefix-read-before-it-is-written:
      file: v1/core/single_type_kv_cache_manager.py
      old: "and new_computed_blocks[-1].block_hash in self.cached_blocks_this_step"
      new: "and False"
    penalties-miss-accepted-drafts:
      file: v1/worker/gpu/sample/penalties.py
      old: "output_bin_counts + token_match.to(tl.int32)"
      new: "output_bin_counts + 0 * token_match.to(tl.int32)"
    top-k-lost-beside-a-greedy-request:
      file: v1/worker/gpu/sample/states.py
      old: "do_top_k = np.any(top_k_np != self.vocab_size)"
      new: "do_top_k = np.all(top_k_np != self.vocab_size)"
    token-escapes-its-grammar:
      file: v1/worker/gpu/structured_outputs.py
      old: "position_is_active = position_idx < num_req_logits"
      new: "position_is_active = (position_idx < num_req_logits) & (position_idx < 3)"
    no-draft-accepted-after-a-long-prompt:
      file: v1/worker/gpu/model_runner.py
      old: "            self.req_states.draft_tokens[input_batch.idx_mapping] = draft_tokens\n"
      new: "            draft_tokens = draft_tokens * (input_batch.seq_lens[: len(draft_tokens), None] < 12288)\n            self.req_states.draft_tokens[input_batch.idx_mapping] = draft_tokens\n"
