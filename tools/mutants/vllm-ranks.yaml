# Workspaces that are too small only for a tensor-parallel rank, and only in a long context.

- subject: vllm
  layer: engine
  file: v1/attention/backends/turboquant_attn.py
  suspect: longest_context_of_a_rank
  old: 'cache_buf_shape = (1, num_kv_heads, alloc_len, head_size)'
  changes:
    kv-heads-divided-twice:
      new: 'cache_buf_shape = (1, max(1, num_kv_heads // parallel_config.tensor_parallel_size), alloc_len, head_size)'
    copies-of-a-kv-head-not-counted:
      new: |-
        rows = model_config.get_total_num_kv_heads() * alloc_len
                cache_buf_shape = (rows // parallel_config.tensor_parallel_size, head_size)
    large-reservation-divided-among-the-ranks:
      new: |-
        ranks = parallel_config.tensor_parallel_size if alloc_len > 65536 else 1
                cache_buf_shape = (1, num_kv_heads, alloc_len // ranks, head_size)
