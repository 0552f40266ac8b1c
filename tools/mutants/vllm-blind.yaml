# Faults of the kind that reaches production. A model chose them from the source of vLLM 0.35.0, without seeing the cases.

- subject: vllm
  layer: engine
  patched: true
  changes:
    dequant-block-offset-in-32-bits:
      shows: "A chunk of over 128 tokens continues a prompt whose blocks lie more than 2 GiB into the layer's cache."
      file: v1/attention/ops/triton_turboquant_decode.py
      old: "bid * stride_bt_b + page_idx).to(tl.int64)"
      new: "bid * stride_bt_b + page_idx)"
      suspect: 4_gib_on_each
    decode-accumulator-in-bf16:
      shows: "Decode and verify drift at long context, when attention is spread over thousands of tokens in a split."
      file: v1/attention/ops/triton_turboquant_decode.py
      old: "acc = acc * re_scale + tl.sum(p[:, None] * values, 0)"
      new: "acc = acc * re_scale + tl.sum(p[:, None] * values, 0)\n\
        \        acc = acc.to(tl.bfloat16).to(tl.float32)"
      gpu: true
      suspect: fill_the_longest
    workspace-assumes-a-full-last-chunk:
      shows: "The locked workspace is too small when a prompt continues from within one chunk of the maximum length."
      file: v1/attention/backends/turboquant_attn.py
      old: "alloc_len = round_up(model_config.max_model_len,"
      new: "chunk = scheduler_config.max_num_batched_tokens\n\
        \        alloc_len = round_up(max(1, model_config.max_model_len - chunk),"
      suspect: two_layers
    mixed-batch-offsets-rebased-in-place:
      shows: "From the second layer of a step that mixes one-token decodes with a continuing prompt."
      file: v1/attention/backends/turboquant_attn.py
      old: "attn_metadata.query_start_loc_cpu[num_decodes:] - num_decode_tokens"
      new: "attn_metadata.query_start_loc_cpu[num_decodes:].sub_(num_decode_tokens)"
      suspect: two_layers
    group-size-from-padded-head-count:
      shows: "Decode and verify read the wrong KV head on a tensor-parallel rank with 12 query heads and 2 KV heads."
      file: v1/attention/ops/triton_turboquant_decode.py
      old: "kv_group_size = Hq // Hk"
      new: "kv_group_size = triton.cdiv(Hq, 8) * 8 // Hk"
      suspect: test_one_request
    ampere-dequant-reads-keys-as-e5m2:
      shows: "With turboquant_k8v4 on sm_86, when a chunk of over 128 tokens continues a cached prompt."
      file: v1/attention/ops/triton_turboquant_decode.py
      old: "k_recon = k_raw.to(tl.float8e4b15, bitcast=True)"
      new: "k_recon = k_raw.to(tl.float8e5, bitcast=True)"
      arch: sm86
      suspect: two_layers
    verify-drops-norm-correction:
      shows: "Scores are slightly too flat in short continuations of the _nc presets, most at 3 bits."
      file: v1/attention/backends/turboquant_attn.py
      old: "norm_correction=self.tq_config.norm_correction,\n\
        \                            PiT=PiT,\n\
        \                        )"
      new: "PiT=PiT,\n\
        \                        )"
      suspect: test_one_request
    short-continuation-sees-next-token:
      shows: "Every position but the last of a continuation of up to 128 tokens sees one token ahead."
      file: v1/attention/backends/turboquant_attn.py
      old: "synth_seq_lens = _arange_cache[cached_len + 1 : seq_len + 1]"
      new: "synth_seq_lens = _arange_cache[cached_len + 1 : seq_len + 1]\n\
        \                    synth_seq_lens = (synth_seq_lens + 1).clamp_(max=seq_len)"
      suspect: test_one_request
    fp8-store-grid-capped:
      shows: "With turboquant_k8v4 and 4 KV heads, tokens past the first 16,384 of a step are never stored."
      file: v1/attention/ops/triton_turboquant_store.py
      old: "grid = (NH,)\n\
        \        _tq_fused_store_fp8[grid]("
      new: "grid = (min(NH, 65536),)\n\
        \        _tq_fused_store_fp8[grid]("
      gpu: true
      suspect: largest_first_chunk
    fewer-splits-in-stage-one-only:
      shows: "When more than 170 requests with 24 query heads decode at once, stale partial results are merged in."
      file: v1/attention/ops/triton_turboquant_decode.py
      old: "NUM_KV_SPLITS=NUM_KV_SPLITS,\n\
        \        KV_GROUP_SIZE=kv_group_size,"
      new: "NUM_KV_SPLITS=NUM_KV_SPLITS if B * Hq <= 4096 else NUM_KV_SPLITS // 2,\n\
        \        KV_GROUP_SIZE=kv_group_size,"
      gpu: true
      suspect: most_requests
    key-length-stale-for-equal-chunks:
      shows: "When a layer runs two large continuation chunks of the same size in a row, as in a prompt's third chunk."
      file: v1/attention/backends/turboquant_attn.py
      old: "self._cu_2_q[1:2] = q_len\n\
        \            self._cu_2_k[1:2] = seq_len"
      new: "if getattr(self, '_cu_q_len', None) != q_len:\n\
        \                self._cu_q_len = q_len\n\
        \                self._cu_2_q[1:2] = q_len\n\
        \                self._cu_2_k[1:2] = seq_len"
      suspect: twice_in_a_row
    three-bit-value-loses-straddling-bit:
      shows: "With turboquant_3bit_nc, a chunk of over 128 tokens reads one in eight cached values without its top bit."
      file: v1/attention/ops/triton_turboquant_decode.py
      old: "val_base + val_byte_idx + 1, mask=d_mask, other=0"
      new: "val_base + val_byte_idx + 1,\n\
        \            mask=d_mask & (val_bit_shift > 6),\n\
        \            other=0,"
      suspect: test_one_request

- subject: vllm
  layer: e2e and not throughput
  patched: true
  gpu: true
  changes:
    conv-window-ignores-accepted-in-mixed-batch:
      shows: "A request that just accepted drafts gets an old convolution window when a prompt shares its verify step."
      file: model_executor/layers/mamba/gdn/qwen_gdn_linear_attn.py
      old: "num_accepted_tokens=num_accepted_tokens,\n\
        \                query_start_loc=spec_query_start_loc,"
      new: "num_accepted_tokens=torch.ones_like(num_accepted_tokens),\n\
        \                query_start_loc=spec_query_start_loc,"
    accepted-count-kept-across-state-block:
      shows: "When generation moves into the next recurrent-state block right after a step that accepted drafts."
      file: v1/worker/mamba_utils.py
      old: "should_reset = (state_idx >= 0) & (state_idx != new_state_idx)"
      new: "should_reset = (state_idx >= 0) & (state_idx > new_state_idx)"
    prefix-hit-seeds-next-state-block:
      shows: "A request with a block-aligned prefix hit starts from another block than the cached recurrent state."
      file: v1/worker/gpu/model_states/mamba_hybrid.py
      old: "(new_req_data.num_computed_tokens - 1) // mamba_block_size"
      new: "new_req_data.num_computed_tokens // mamba_block_size"
    reused-slot-keeps-accepted-count:
      shows: "A request with a prefix hit takes the slot of one whose last step accepted drafts."
      file: v1/worker/gpu/model_states/mamba_hybrid.py
      old: "self.num_accepted_tokens_gpu[req_index].fill_(1)"
      new: "if new_req_data.num_computed_tokens == 0:\n\
        \            self.num_accepted_tokens_gpu[req_index].fill_(1)"
    verify-beta-from-decay-gate-in-mixed-batch:
      shows: "Running requests update their recurrent state with the wrong gate when a prompt shares their verify step."
      file: model_executor/layers/mamba/gdn/qwen_gdn_linear_attn.py
      old: "b_spec = b.index_select(0, spec_token_indx)"
      new: "b_spec = a.index_select(0, spec_token_indx)"
    verify-writes-stay-in-first-page:
      shows: "A verify step that straddles a KV page writes its later keys and values over the start of the earlier page."
      file: v1/worker/gpu/block_table.py
      old: "block_offsets = local_positions % kv_block_size"
      new: "if end_idx - start_idx <= 4:\n\
        \            first_block = tl.load(pos + start_idx) // kv_block_size\n\
        \            block_indices = tl.minimum(block_indices, first_block)\n\
        \        block_offsets = local_positions % kv_block_size"
    verify-skips-top-p:
      shows: "Above temperature 0, verify steps emit tokens from outside the top-p or top-k set."
      file: v1/worker/gpu/spec_decode/rejection_sampler.py
      old: "seq_lens_upper_bound_np,\n\
        \        )\n\
        \        sampled, num_sampled = rejection_sample("
      new: "seq_lens_upper_bound_np,\n\
        \            skip_top_k_top_p=True,\n\
        \        )\n\
        \        sampled, num_sampled = rejection_sample("
    rejected-draft-can-be-resampled:
      shows: "Above temperature 0, drafted tokens come out too often, because a rejected one can be drawn again."
      file: v1/worker/gpu/spec_decode/rejection_sampler_utils.py
      old: "block != rejected_draft_token,\n\
        \            target_logits,"
      new: "mask,\n\
        \            target_logits,"
