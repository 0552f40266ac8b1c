# Faults that only a served hybrid model shows, planted in vLLM 0.35.0 with all patches.

- subject: vllm
  layer: e2e and not throughput
  patched: true
  gpu: true
  file: model_executor/layers/mamba/gdn/qwen_gdn_linear_attn.py
  changes:
    state-not-rolled-back:
      old: "num_accepted_tokens=num_accepted_tokens,\n                    use_qk"
      new: "num_accepted_tokens=1 + 3 * (num_accepted_tokens > 1).int(),\n                    use_qk"
      also:
        - old: "num_accepted_tokens=num_accepted_tokens[:num_requests],\n            state="
          new: "num_accepted_tokens=1 + 3 * (num_accepted_tokens[:num_requests] > 1).int(),\n            state="
      suspect: state_through and mtp
    state-lost-between-chunks:
      file: v1/attention/backends/gdn_attn.py
      old: "prefill_has_initial_state = has_initial_state\n"
      new: "prefill_has_initial_state = torch.zeros_like(has_initial_state)\n"
      suspect: state_across and mtp
    prompt-gets-other-tokens-gates:
      old: 'b.index_select(0, non_spec_token_indx)'
      new: 'b[: len(non_spec_token_indx)]'
      everywhere: true
      suspect: states_side_by_side and mtp
    every-sampled-draft-accepted:
      file: v1/worker/gpu/spec_decode/rejection_sampler_utils.py
      old: 'accepted = target_logprob > tl.log(u) + draft_logprob'
      new: 'accepted = u >= 0'
      suspect: sampled and mtp
