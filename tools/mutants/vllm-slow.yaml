# Paths of vLLM 0.35.0 that stay right, and take three times as long.

- subject: vllm
  layer: (kernels or engine) and throughput
  gpu: true
  file: v1/attention/backends/turboquant_attn.py
  changes:
    decode-kernel-three-times:
      file: v1/attention/ops/triton_turboquant_decode.py
      old: '_tq_decode_stage1[grid]('
      new: 'for _ in range(3): _tq_decode_stage1[grid]('
    verify-step-three-times:
      old: 'out = triton_turboquant_decode_attention('
      new: 'for _ in range(3): out = triton_turboquant_decode_attention('
    long-prefill-three-times:
      old: 'out = self._continuation_prefill('
      new: 'for _ in range(3): out = self._continuation_prefill('
