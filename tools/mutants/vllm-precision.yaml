# Losses of precision that grow with the scores, so that scores of an ordinary size hide them.

- subject: vllm
  layer: kernels
  file: v1/attention/ops/triton_turboquant_decode.py
  suspect: common_offset
  changes:
    log-sums-in-bfloat16:
      old: 'lse = m_prev + tl.log(safe_l)'
      new: 'lse = (m_prev + tl.log(safe_l)).to(tl.bfloat16).to(tl.float32)'
    log-sums-in-float16:
      old: 'lse = m_prev + tl.log(safe_l)'
      new: 'lse = (m_prev + tl.log(safe_l)).to(tl.float16).to(tl.float32)'
    running-maximum-in-float16:
      old: 'm_prev = n_e_max'
      new: 'm_prev = n_e_max.to(tl.float16).to(tl.float32)'
    scores-in-float16:
      old: 'n_e_max = tl.maximum(tl.max(scores, 0), m_prev)'
      new: "scores = scores.to(tl.float16).to(tl.float32)\n        n_e_max = tl.maximum(tl.max(scores, 0), m_prev)"
    rotated-keys-scores-in-bfloat16:
      old: 'scores = vec_norms * term1 * ATTN_SCALE'
      new: 'scores = (vec_norms * term1 * ATTN_SCALE).to(tl.bfloat16).to(tl.float32)'
      suspect: peaked_softmax

- subject: vllm
  layer: engine
  file: v1/attention/backends/turboquant_attn.py
  suspect: common_offset
  changes:
    decode-scratch-in-the-models-dtype:
      old: '((B, Hq, S, D + 1), torch.float32),'
      new: '((B, Hq, S, D + 1), query.dtype),'
    short-chunk-scratch-in-the-models-dtype:
      file: v1/attention/ops/triton_turboquant_decode.py
      old: "D + 1,\n            dtype=torch.float32,"
      new: "D + 1,\n            dtype=query.dtype,"
    long-chunk-scores-in-the-models-dtype:
      old: "with causal mask\n        if _HAS_FLASH_ATTN:"
      new: |-
        with causal mask
                if seq_len < 4096:
                    out = torch.empty_like(query)
                    for i, row in enumerate(query.unflatten(1, (Hk, -1))):
                        keys, values = (x[: cached_len + i + 1].transpose(0, 1) for x in (k_full, v_full))
                        weights = ((row @ keys.mT).float() * self.scale).softmax(-1)
                        out[i] = (weights.to(qdtype) @ values).flatten(0, 1)
                    return out
                if _HAS_FLASH_ATTN:
