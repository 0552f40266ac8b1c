# Written from vLLM 0.35.0's kernels, going through them line by line.

- subject: vllm
  layer: kernels
  file: v1/attention/ops/triton_turboquant_store.py
  changes:
    3-bit-step-divisor:
      old: '/ 7.0'
      new: '/ 8.0'
      suspect: stored_fields
    step-floor-too-high:
      old: 'v_scale > 1e-8, v_scale, 1e-8'
      new: 'v_scale > 1e-4, v_scale, 1e-4'
      suspect: unusual_vectors
      everywhere: true
    top-bit-of-a-group-lost:
      old: '>> 16) & 0xFF'
      new: '>> 16) & 0x7F'
      suspect: stored_fields
      everywhere: true
    value-mask-is-the-block:
      old: 'val_offs < VAL_DATA_BYTES'
      new: 'val_offs < BLOCK_VAL'
      suspect: head_size
    maximum-includes-masked-lanes:
      old: 'tl.where(d_mask, val_vec, -float("inf"))'
      new: 'val_vec'
      suspect: head_size
      everywhere: true
    padding-test-misses-minus-one:
      old: 'if slot < 0:'
      new: 'if slot < -1:'
      suspect: padding
      everywhere: true
    block-in-32-bits:
      old: '(slot // BLOCK_SIZE).to(tl.int64)'
      new: '(slot // BLOCK_SIZE).to(tl.int32)'
      suspect: beyond_4_gib
      everywhere: true
    heads-assumed-power-of-two:
      old: 'pid % H'
      new: 'pid & (H - 1)'
      suspect: stored_fields
      everywhere: true
    fp8-keys-written-unmasked:
      old: 'k_bytes, mask=d_mask'
      new: 'k_bytes'
      suspect: head_size
    search-depth-constant:
      old: 'range(MSE_BITS)'
      new: 'range(3)'
      suspect: stored_fields
    last-midpoint-never-read:
      old: 'mid, N_CENTROIDS - 2'
      new: 'mid, N_CENTROIDS - 3'
      suspect: stored_fields
    norm-epsilon-for-float16:
      old: 'norms + 1e-8'
      new: 'norms + 1e-4'
      suspect: unusual_vectors
    norm-taken-before-upcast:
      old: 'k_flat.norm(dim=1, keepdim=True)'
      new: 'key.reshape(NH, D).norm(dim=1, keepdim=True).float()'
      suspect: stored_fields
    block-stride-computed:
      old: 'stride_block = kv_cache.stride(0)'
      new: 'stride_block = block_size * kv_cache.stride(1)'
      suspect: gaps
    group-count-left-at-default:
      old: 'BLOCK_GRP=block_grp,'
      new: ''
      suspect: stored_fields
      everywhere: true

- subject: vllm
  layer: kernels
  file: v1/attention/ops/triton_turboquant_decode.py
  changes:
    minor-version-picks-fp8-format:
      old: 'cap < (8, 9)'
      new: 'cap[1] < 9'
      suspect: distortion
    kv-head-by-remainder:
      old: 'hid // KV_GROUP_SIZE'
      new: 'hid % NUM_KV_HEADS'
      suspect: ragged
    split-length-differs-from-merge:
      old: 'tl.cdiv(seq_len, NUM_KV_SPLITS)'
      new: 'seq_len // NUM_KV_SPLITS + 1'
      suspect: edges
    tile-runs-into-next-split:
      old: 'kv_offs < split_end'
      new: 'kv_offs < seq_len'
      suspect: ragged
    running-maximum-starts-finite:
      old: 'm_prev = -float("inf")'
      new: 'm_prev = -20.0'
      suspect: unusual_vectors
    correction-epsilon:
      old: 'c_norm_sq + 1e-16'
      new: 'c_norm_sq + 1e-2'
      suspect: ragged
      everywhere: true
    tile-assumed-inside-one-page:
      old: 'kv_offs // BLOCK_SIZE'
      new: 'start_n // BLOCK_SIZE + 0 * kv_range'
      suspect: edges
    block-number-in-32-bits:
      old: '        ).to(tl.int64)'
      new: '        ).to(tl.int32)'
      suspect: beyond_4_gib
    lone-weight-taken-for-empty:
      old: 'l_prev > 0.0'
      new: 'l_prev > 1.01'
      suspect: ragged
    norm-correction-not-passed:
      old: '1 if norm_correction else 0'
      new: '0'
      suspect: bias
    layout-cache-ignores-value-bits:
      old: 'key = (D, mse_bits, value_quant_bits,'
      new: 'key = (D, mse_bits,'
      suspect: ragged
    merge-reads-the-whole-block:
      old: 'Lv=D,'
      new: 'Lv=cfg["BLOCK_D"],'
      suspect: head_size
    code-across-two-bytes-cut:
      old: 'raw16 = mse_raw0 | (mse_raw1 << 8)'
      new: 'raw16 = mse_raw0'
      suspect: ragged
    query-stride-computed:
      old: 'q_rot.stride(1),'
      new: 'triton.next_power_of_2(D),'
      suspect: head_size

- subject: vllm
  layer: kernels
  file: model_executor/layers/quantization/turboquant/config.py
  changes:
    norm-priced-as-float32:
      old: 'norm_bytes = 2'
      new: 'norm_bytes = 4'
      suspect: slot_size
    one-preset-without-correction:
      old: "3,\n        \"value_quant_bits\": 4,\n        \"norm_correction\": True"
      new: "3,\n        \"value_quant_bits\": 4,\n        \"norm_correction\": False"
      suspect: ragged

- subject: vllm
  layer: kernels
  file: model_executor/layers/quantization/turboquant/centroids.py
  changes:
    solver-stops-early:
      old: 'max_iter: int = 200'
      new: 'max_iter: int = 50'
      suspect: lloyd_max

- subject: vllm
  layer: kernels
  file: v1/attention/backends/turboquant_attn.py
  changes:
    another-hadamard-matrix:
      old: 'torch.cat([H, -H], 1)'
      new: 'torch.cat([-H, H], 1)'
      suspect: stored_fields
