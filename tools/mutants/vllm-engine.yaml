# Faults in vLLM 0.35.0's backend, metadata builder, workspace and planner.

- subject: vllm
  layer: engine
  file: v1/attention/backends/turboquant_attn.py
  changes:
    two-tokens-taken-for-decode:
      old: 'cam.max_query_len > 1'
      new: 'cam.max_query_len > 2'
      suspect: first_chunk_to_decode
    each-layer-keeps-its-scratch:
      old: "max_num_kv_splits=self.max_num_kv_splits,\n        )\n        return result"
      new: "max_num_kv_splits=self.max_num_kv_splits,\n        )\n        layer._kept = mid_o_buf.clone()\n        return result"
      suspect: each_layer_keeps
    dequant-block-size-capped:
      old: 'block_size = kv_cache.shape[1]'
      new: 'block_size = min(kv_cache.shape[1], 2048)'
      suspect: hybrids_block
    lengths-copied:
      old: 'seq_lens=cam.seq_lens,'
      new: 'seq_lens=cam.seq_lens.clone(),'
      suspect: replay_follows
    block-table-copied:
      old: 'cam.block_table_tensor,'
      new: 'cam.block_table_tensor.clone(),'
      suspect: replay_follows
    graph-support-overstated:
      old: 'AttentionCGSupport.UNIFORM_BATCH'
      new: 'AttentionCGSupport.ALWAYS'
      suspect: replay_follows
    host-offsets-not-passed:
      old: '=cam.query_start_loc_cpu,'
      new: '=None,'
      suspect: capture_reads
    decode-takes-host-lengths:
      old: 'seq_lens=cam.seq_lens,'
      new: 'seq_lens=cam.seq_lens.copy_(cam.seq_lens_cpu_upper_bound),'
      suspect: host_lengths
    verify-steps-counted-as-decodes:
      old: 'supports_spec_as_decode=False'
      new: 'supports_spec_as_decode=True'
      suspect: replay_follows or host_lengths
    scratch-for-one-request:
      old: '= scheduler_config.max_num_seqs'
      new: '= 1'
      suspect: largest_batch_after
    scratch-for-half-the-context:
      old: 'model_config.max_model_len - 1'
      new: 'model_config.max_model_len // 2'
      suspect: longest_context_after
    nothing-reserved:
      old: "        self._reserve_workspace()\n"
      new: ''
      suspect: stays_where
    rows-see-one-token-less:
      old: '[cached_len + 1 : seq_len + 1]'
      new: '[cached_len:seq_len]'
      suspect: one_request
    short-chunk-reads-first-table:
      old: '[i : i + 1].expand('
      new: '[:1].expand('
      suspect: test_batch
    long-chunk-reads-first-table:
      old: "[i : i + 1],\n                        cached_len"
      new: "[:1],\n                        cached_len"
      suspect: test_batch
    mixed-batch-table-not-sliced:
      old: '.block_table[num_decodes:]'
      new: '.block_table'
      suspect: test_batch
    mixed-batch-offsets-not-rebased:
      old: '.query_start_loc[num_decodes:] - num_decode_tokens'
      new: '.query_start_loc[num_decodes:]'
      suspect: test_batch
    mixed-batch-host-offsets-not-rebased:
      old: '_cpu[num_decodes:] - num_decode_tokens'
      new: '_cpu[num_decodes:]'
      suspect: test_batch
    mixed-batch-takes-shortest-length:
      old: '[num_decodes:].max()'
      new: '[num_decodes:].min()'
      suspect: test_batch
    mixed-batch-keys-not-sliced:
      old: 'k[num_decode_tokens:],'
      new: 'k[: N - num_decode_tokens],'
      suspect: test_batch
    prefill-scale-left-at-default:
      old: 'softmax_scale=self.scale'
      new: 'softmax_scale=None'
      suspect: one_request
      everywhere: true
    prefill-not-causal:
      old: ' causal=True'
      new: ' causal=False'
      suspect: one_request
      everywhere: true
    length-table-one-short:
      old: '_ac.shape[0] <= _max_seq'
      new: '_ac.shape[0] < _max_seq'
      suspect: rejections
    first-chunk-offsets-accumulate:
      old: 'self._cu_2[1:2] = q_len'
      new: 'self._cu_2[1:2] += q_len'
      suspect: test_batch
    one-cached-token-taken-for-none:
      old: 'if q_len == seq_len:'
      new: 'if q_len >= seq_len - 1:'
      suspect: one_request
    partial-page-not-dequantized:
      old: 'grid = (alloc_len,'
      new: 'grid = (cached_len // block_size * block_size,'
      suspect: one_request
    cached-keys-not-rotated-back:
      old: 'k_flat @ Pi_half'
      new: 'k_flat'
      suspect: one_request
    chunk-left-out-of-key-length:
      old: 'self._cu_2_k[1:2] = seq_len'
      new: 'self._cu_2_k[1:2] = cached_len'
      suspect: one_request
    context-copied-in-float64:
      old: 'k_cached_trim.to(qdtype)'
      new: 'k_cached_trim.double().to(qdtype)'
      suspect: memory_that_grows
    long-chunk-without-correction:
      old: '1 if self.tq_config.norm_correction else 0'
      new: '0'
      suspect: one_request
      everywhere: true
    long-chunk-page-size-constant:
      old: 'BLOCK_SIZE=block_size'
      new: 'BLOCK_SIZE=16'
      suspect: first_chunk_to_decode
      everywhere: true
    long-chunk-assumes-dense-pages:
      old: "kv_cache.stride(0),\n                kv_cache.stride(1),"
      new: "block_size * kv_cache.stride(1),\n                kv_cache.stride(1),"
      suspect: gaps

- subject: vllm
  layer: engine
  file: v1/attention/ops/triton_turboquant_decode.py
  changes:
    dequantizer-reads-first-head:
      old: 'hid = bh % NUM_KV_HEADS'
      new: 'hid = 0'
      suspect: one_request
    dequantizer-offset-in-32-bits:
      old: '+ page_idx).to(tl.int64)'
      new: '+ page_idx)'
      suspect: beyond_4_gib
    dequantizer-writes-past-the-head:
      old: 'v_vals.to(tl.float16), mask=d_mask'
      new: 'v_vals.to(tl.float16)'
      layer: engine and slow
      suspect: head_size
    dequantizer-3-bit-mask:
      old: '(raw16_val >> val_bit_shift) & 0x7'
      new: '(raw16_val >> val_bit_shift) & 0xF'
      suspect: one_request

- subject: vllm
  layer: engine
  file: v1/worker/workspace.py
  changes:
    buffers-overlap:
      old: 'offsets = list(accumulate([0] + aligned_bytes[:-1]))'
      new: 'offsets = [0] * len(aligned_bytes)'
      suspect: one_request

- subject: vllm
  layer: engine
  file: model_executor/layers/quantization/turboquant/config.py
  changes:
    one-boundary-layer:
      old: 'n: int = 2'
      new: 'n: int = 1'
      suspect: planned
    hybrid-skips-an-attention-layer:
      old: "attn_indices)\n            return []"
      new: "attn_indices)\n            return [str(attn_indices[0])]"
      suspect: planned

- subject: vllm
  layer: engine
  file: platforms/interface.py
  changes:
    hybrid-page-priced-unpacked:
      old: '_pack_backend.customize_spec(tq_spec).page_size_bytes'
      new: '4 * tq_spec.num_kv_heads * tq_spec.head_size'
      suspect: planned

- subject: vllm
  layer: engine
  file: v1/core/sched/scheduler.py
  changes:
    scheduler-waits-for-a-whole-block:
      old: 'if aligned_end > start or block_size <= max_prefill_tokens:'
      new: 'if True:'
      suspect: batch_budget

- subject: vllm
  layer: engine
  file: model_executor/layers/attention/attention.py
  changes:
    wide-heads-silently-unquantized:
      old: "            if skip:\n"
      new: "            if skip or head_size > 256:\n"
      suspect: sliding

- subject: vllm
  layer: engine
  file: v1/worker/gpu/cudagraph_utils.py
  changes:
    graph-size-rounded-to-eight:
      old: 'num_tokens=n * q,'
      new: 'num_tokens=-(-n * q // 8) * 8,'
      suspect: whole_verify_steps
