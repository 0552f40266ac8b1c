# Faults in vLLM 0.35.0's scheduler, cache managers, runner, sampler, drafter and frontend. A language model chose them
# without seeing the cases, and showed that each changes what a client sees.

- subject: vllm
  layer: e2e and not throughput
  patched: true
  suspect: traffic
  changes:
    stop-token-at-limit-reads-length:
      file: v1/core/sched/utils.py
      old: "    if last_token_id in sampling_params.stop_token_ids_set:\n"
      new: "    has_room = request.num_output_tokens < request.max_tokens\n    if has_room and last_token_id in sampling_params.stop_token_ids_set:\n"
      shows: "When a stop_token_ids token is exactly the max_tokens-th token, the reply ends with finish_reason length instead of stop and keeps the stop token's text."
    cancelled-request-stays-queued:
      file: v1/core/sched/scheduler.py
      old: "            self.waiting.remove_requests(waiting_requests_to_remove)\n"
      new: ""
      shows: "When a client disconnects while its request is still waiting in the queue, the engine dies once that request reaches the front and every other request gets an error."
    pending-grammar-flag-overwritten:
      file: v1/core/sched/async_scheduler.py
      old: "pending_structured_output_tokens |= request"
      new: "pending_structured_output_tokens = request"
      shows: "When a structured-output request joins a batch in which another is already decoding, the older one is masked with a stale grammar state and fails or breaks its format."
    lookahead-hash-drops-salt:
      file: v1/core/kv_cache_utils.py
      old: "extra_keys = (extra_keys, request.all_token_ids[end_token_idx])"
      new: "extra_keys = (request.all_token_ids[end_token_idx],)"
      shows: "With MTP on, requests with different cache_salt values share cached prefixes, so the second tenant sees cached tokens."
    freed-blocks-evicted-head-first:
      file: v1/core/single_type_kv_cache_manager.py
      old: "free_blocks(reversed(self.pop_blocks_for_free(request_id)))"
      new: "free_blocks(self.pop_blocks_for_free(request_id))"
      shows: "When cache pressure evicts only part of an earlier prompt, its head goes first, so resending it gets no cached tokens instead of most of them."
    hash-chain-restarts-in-decode:
      file: v1/core/kv_cache_utils.py
      old: "        prev_block_hash_value = (\n            request.block_hashes[-1] if request.block_hashes else None\n        )\n"
      new: "        prev_block_hash_value = None\n"
      shows: "Blocks filled during generation are hashed without their parent, so the next turn of a conversation gets no prefix hit on the previous answer."
    duplicate-block-eviction-leaves-stale-entry:
      file: v1/core/block_pool.py
      old: "            self._cache[key] = next(iter(dup_ids))\n"
      new: ""
      shows: "After a prompt of a whole number of blocks is sent twice and then evicted, its hash still points at a recycled block, so later requests with that prefix read another request's cache and give wrong text."
    same-step-mamba-state-reused:
      file: v1/core/single_type_kv_cache_manager.py
      old: "                self.cached_blocks_this_step.add(block.block_hash)\n"
      new: ""
      shows: "On a hybrid model, requests with the same uncached long prefix that arrive together start from a recurrent state that is not yet written and give wrong text."
    slot-keeps-accepted-count:
      file: v1/worker/gpu/model_states/mamba_hybrid.py
      old: "        # Must reset the speculative acceptance count in this idx which could be stale.\n        self.num_accepted_tokens_gpu[req_index].fill_(1)\n"
      new: ""
      shows: "With MTP on a hybrid model, a prefix-hit request that takes the slot of one which ended on accepted drafts restores the wrong recurrent state and gives wrong text."
    resumed-output-counted-as-prompt:
      file: v1/worker/gpu/model_runner.py
      old: "            prompt_len = new_req_data.prompt_len\n"
      new: "            prompt_len = len(new_req_data.prefill_token_ids)\n"
      shows: "After a preemption the tokens generated so far count as prompt, so min_tokens starts again and a request that should stop runs on to max_tokens."
    block-table-last-column-refused:
      file: v1/worker/gpu/block_table.py
      old: "if end > row_capacity:"
      new: "if end >= row_capacity:"
      shows: "A request that grows into the last block of the context window kills the engine and gets an error."
    boundary-state-not-saved-in-batches:
      file: v1/worker/gpu/model_states/mamba_hybrid.py
      old: "            and num_computed_tokens is not None\n            and self._mamba_ctx is not None\n"
      new: "            and num_computed_tokens is not None\n            and num_reqs == 1\n            and self._mamba_ctx is not None\n"
      shows: "With MTP on a hybrid model, an answer that crosses a block boundary while other requests run caches the wrong recurrent state, so the conversation's next turn gives wrong text."
    allowed-ids-linger-in-slot:
      file: v1/worker/gpu/sample/logit_bias.py
      old: "        else:\n            self.num_allowed_token_ids.np[req_idx] = 0\n"
      new: ""
      shows: "A request with logit_bias that takes the slot of an earlier allowed_token_ids request is confined to that request's tokens."
    min-p-skipped-in-mixed-batch:
      file: v1/worker/gpu/sample/states.py
      old: "if np.all(self.min_p.np[idx_mapping_np] == 0.0):"
      new: "if np.any(self.min_p.np[idx_mapping_np] == 0.0):"
      shows: "min_p is ignored whenever a request without min_p shares the batch, so tokens below the cut are sampled."
    verified-logprobs-are-processed:
      file: v1/worker/gpu/spec_decode/rejection_sampler.py
      old: "processed_logits if use_processed_logits else logits[lo:hi],"
      new: "processed_logits,"
      shows: "With speculation, log-probabilities after the first token reflect temperature, penalties and top-k instead of the model's raw distribution."
    grammar-mask-on-wrong-row:
      file: v1/worker/gpu/structured_outputs.py
      old: "req_id_to_idx = {req_id: i for i, req_id in enumerate(input_batch.req_ids)}"
      new: "req_id_to_idx = {req_id: i for i, req_id in enumerate(grammar_req_ids)}"
      shows: "When a structured-output request shares a batch with an earlier plain one, its mask lands on the plain request, so it fails and the plain reply is corrupted."
    drafter-skipped-when-no-drafts-needed:
      file: v1/worker/gpu/spec_decode/target_dependent_ar/speculator.py
      old: "        self._copy_request_inputs(\n            num_reqs,\n"
      new: "        if num_speculative_tokens == 0:\n            return self.draft_tokens[:num_reqs].fill_(-1)\n        self._copy_request_inputs(\n            num_reqs,\n"
      shows: "The drafter's cache misses the early chunks of a long prompt, so draft acceptance collapses for prompts prefilled in several steps."
    drafts-stored-in-slot-order:
      file: v1/worker/gpu/model_runner.py
      old: "            self.req_states.draft_tokens[input_batch.idx_mapping] = draft_tokens\n"
      new: "            slots = input_batch.idx_mapping.sort().values\n            self.req_states.draft_tokens[slots] = draft_tokens\n"
      shows: "With several requests in a batch, they receive each other's drafts and draft acceptance collapses, though the text stays right."
    structured-drafts-not-copied-back:
      file: v1/worker/gpu/spec_decode/utils.py
      old: "        if not input_batch.has_structured_output_reqs:\n"
      new: "        if not input_batch.has_structured_output_reqs or input_batch.has_prefill:\n"
      shows: "With MTP, drafts made in a step that holds a prefill are not handed to the grammar, so a structured-output request verifies them unmasked and fails or breaks its format."
    draft-positions-shared-in-batch:
      file: v1/worker/gpu/spec_decode/target_dependent_ar/speculator.py
      old: "        self.input_buffers.positions[:num_reqs] = positions\n"
      new: "        self.input_buffers.positions[:num_reqs] = positions.max()\n"
      shows: "When requests of different lengths share a batch, the shorter ones draft their second and third tokens at the longest one's position, so draft acceptance falls."
    seeded-choices-share-seed:
      file: v1/engine/parallel_sampling.py
      old: "child_sampling_params.seed = seed + index"
      new: "child_sampling_params.seed = seed"
      shows: "A sampled request with a seed and n greater than 1 returns identical choices."
    stop-holdback-uses-shortest:
      file: v1/engine/detokenizer.py
      old: "max(len(s) for s in self.stop) - 1"
      new: "min(len(s) for s in self.stop) - 1"
      shows: "A streamed request with stop strings of different lengths leaks the start of the longer stop string into its text."
    cancel-leaves-children-running:
      file: v1/engine/output_processor.py
      old: "                    request_ids_to_abort.extend(child_reqs)\n"
      new: ""
      shows: "When a client disconnects from a request with n greater than 1, its choices keep running in the engine until max_tokens, holding slots and cache."
    stream-choice-index-collides:
      file: entrypoints/openai/completion/serving.py
      old: "i = output.index + prompt_idx * num_choices"
      new: "i = output.index + prompt_idx"
      shows: "A streamed request with several prompts and n greater than 1 labels chunks of different choices with the same index, mixing their texts."
    mixed-batch-treated-as-decode:
      file: v1/worker/gpu/model_runner.py
      old: "has_prefill = bool(is_prefilling_np.any())"
      new: "has_prefill = bool(is_prefilling_np.all())"
      shows: "A prompt that is prefilled while another request is decoding never has its tokens copied into the batch, so it gets a reply to leftover tokens."
    resume-schedules-prompt-only:
      file: v1/core/sched/scheduler.py
      old: "num_new_tokens = request.num_tokens - num_computed_tokens\n"
      new: "num_new_tokens = request.num_prompt_tokens - num_computed_tokens\n"
      shows: "When a preempted request resumes with a prefix hit that reaches past its prompt into its own output, the engine dies and all requests get errors."
    drafter-ignores-rejections:
      file: v1/worker/gpu/spec_decode/target_dependent_ar/speculator.py
      old: "            num_sampled,\n            num_rejected,\n            last_sampled,\n"
      new: "            num_sampled,\n            torch.zeros_like(num_rejected),\n            last_sampled,\n"
      shows: "After a draft is rejected, the drafter continues from the rejected tokens, so draft acceptance falls sharply on text where it sometimes misses, though the text stays right."
