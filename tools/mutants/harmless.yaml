# Changes that leave the results right. Each runs a whole layer, and must change no outcome.

- subject: reference
  layer: kernels
  file: decode.py
  harmless: true
  changes:
    reference-tile-size:
      old: '= 2048, 4096'
      new: '= 2048, 2048'
    reference-split-count:
      old: 'self.max_splits, room)'
      new: '3, room)'

- subject: reference
  layer: kernels
  file: store.py
  harmless: true
  changes:
    reference-ties-round-down:
      old: 'direction >= tl.load'
      new: 'direction > tl.load'

- subject: vllm
  layer: kernels
  file: v1/attention/ops/triton_turboquant_decode.py
  harmless: true
  changes:
    vllm-tile-size:
      old: 'BLOCK_KV = 4'
      new: 'BLOCK_KV = 16'
    vllm-split-count:
      old: 'NUM_KV_SPLITS = max_num_kv_splits'
      new: 'NUM_KV_SPLITS = max(max_num_kv_splits // 2, 1)'
    vllm-maximum-rounded-before-each-use:
      old: 'n_e_max = tl.maximum(tl.max(scores, 0), m_prev)'
      new: 'n_e_max = tl.maximum(tl.max(scores, 0), m_prev).to(tl.bfloat16).to(tl.float32)'
    vllm-kernel-renamed:
      old: '_tq_decode_stage1'
      new: '_attend_split'
      everywhere: true

- subject: vllm
  layer: kernels
  file: model_executor/layers/quantization/turboquant/centroids.py
  harmless: true
  changes:
    vllm-solver-runs-longer:
      old: 'max_iter: int = 200'
      new: 'max_iter: int = 1000'

- subject: vllm
  layer: engine
  file: v1/attention/backends/turboquant_attn.py
  harmless: true
  changes:
    vllm-long-chunk-helper-renamed:
      old: '_continuation_prefill'
      new: '_long_chunk'
      everywhere: true
    vllm-layer-buffers-renamed:
      old: '._tq_Pi'
      new: '._rotation'
      everywhere: true
    vllm-long-chunk-threshold:
      old: '_THRESHOLD = 128'
      new: '_THRESHOLD = 64'
