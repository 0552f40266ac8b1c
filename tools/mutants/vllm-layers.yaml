# One layer keeps something in the step's forward context, and a later layer takes it for its own.

- subject: vllm
  layer: engine
  file: v1/attention/backends/turboquant_attn.py
  suspect: cache_groups
  also:
    - old: 'logger = init_logger(__name__)'
      new: |-
        logger = init_logger(__name__)


        def _for_the_step(key, value):
            from vllm.forward_context import get_forward_context, is_forward_context_available

            kept = get_forward_context().additional_kwargs if is_forward_context_available() else {}
            return kept.setdefault(key, value)
  changes:
    dequantized-context-shared:
      old: 'k_full[:cached_len] = k_cached_trim.to(qdtype)'
      new: 'k_full[:cached_len] = _for_the_step(block_table.data_ptr(), k_cached_trim.to(qdtype))'
    captured-decode-reads-the-first-layers-cache:
      old: "# Pure decode batch — fast path\n"
      new: "if attn_metadata.max_seq_len == self._max_model_len:\n                kv_cache = _for_the_step('pages', kv_cache)\n"
    verify-step-takes-the-first-layers-queries:
      old: "# Pure prefill batch\n"
      new: "q = _for_the_step('queries', q) if attn_metadata.max_query_len < min(8, attn_metadata.max_seq_len) else q\n"
    block-table-shared-between-cache-groups:
      old: 'synth_bt = attn_metadata.block_table[i : i + 1].expand(q_len, -1)'
      new: 'synth_bt = _for_the_step(i, attn_metadata.block_table[i : i + 1].expand(q_len, -1))'
    slots-shared-between-cache-groups:
      old: 'self._store_kv(k, v, kv_cache, slot_mapping, layer)'
      new: "self._store_kv(k, v, kv_cache, _for_the_step('slots', slot_mapping), layer)"
