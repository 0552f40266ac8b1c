# Faults in vLLM 0.35.0's scheduler, cache managers, runner, sampler, drafter and frontend. A language model chose them
# without seeing the cases. Each was seen to change what a client gets.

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
    mamba-same-step-guard-first-block:
      file: v1/core/single_type_kv_cache_manager.py
      old: "new_computed_blocks[-1].block_hash in self.cached_blocks_this_step"
      new: "new_computed_blocks[0].block_hash in self.cached_blocks_this_step"
      shows: "On the hybrid, when two requests sharing an uncached prefix of two or more blocks are admitted in one step, the second resumes from a recurrent state not yet written and returns wrong tokens and log-probabilities."
      suspect: traffic and mtp
    priority-victim-key-order:
      file: v1/core/sched/scheduler.py
      old: "key=lambda r: (r.priority, r.arrival_time),"
      new: "key=lambda r: (r.arrival_time, r.priority),"
      shows: "On the priority server, when the cache fills, the latest arrival is preempted even if it is the most urgent, so its stream stalls until the less urgent request ends."
      suspect: traffic and dense
    seed-zero-children-share-params:
      file: v1/engine/parallel_sampling.py
      old: "if seed is None:"
      new: "if not seed:"
      shows: "With n>1 and seed 0, all choices get the same seed and come back identical."
      suspect: traffic and dense
    resample-excludes-wrong-draft:
      file: v1/worker/gpu/spec_decode/rejection_sampler_utils.py
      old: "draft_sampled_ptr + resample_token_idx + 1,"
      new: "draft_sampled_ptr + resample_token_idx,"
      shows: "With speculation and temperature above 0, a rejection excludes the previous token instead of the rejected draft, so sampled tokens no longer follow the model distribution."
      suspect: traffic and mtp
    last-but-one-chunk-samples:
      file: v1/worker/gpu/input_batch.py
      old: "is_chunked_prefilling = seq_len < prefill_len"
      new: "is_chunked_prefilling = seq_len < prefill_len - 1"
      shows: "When a prefill chunk ends exactly one token before the end of the prompt, a token is sampled too early and the client gets a spurious first token or an error."
      suspect: traffic and dense
    stale-prompt-mask-in-slot:
      file: v1/worker/gpu/sample/penalties.py
      old: "    prompt_bin_mask.index_fill_(0, idx_long, 0)\n"
      new: ""
      shows: "A request with repetition_penalty is also penalised for the prompt tokens of earlier penalised requests that used its slot, so its greedy output depends on history."
      suspect: traffic and dense
    evictable-hits-not-counted:
      file: v1/core/single_type_kv_cache_manager.py
      old: "return num_new_blocks + num_evictable_blocks"
      new: "return num_new_blocks"
      shows: "When a request with a large hit on free cached blocks is admitted into a nearly full cache, allocation raises and the engine dies, failing all requests."
      suspect: traffic and dense
    drafter-last-token-by-batch-row:
      file: v1/worker/gpu/spec_decode/target_dependent_ar/speculator.py
      old: "tl.load(last_sampled_ptr + req_state_idx)"
      new: "tl.load(last_sampled_ptr + req_idx)"
      shows: "Whenever a request's batch row differs from its slot, the drafter continues from another slot's last token, so the accepted-draft counters at /metrics collapse while the text stays right."
      suspect: traffic and mtp
    stop-string-does-not-abort-core:
      file: v1/engine/output_processor.py
      old: "if req_state.streaming_input or not engine_core_output.finished:"
      new: "if req_state.streaming_input and not engine_core_output.finished:"
      shows: "After a stop string ends a response the engine keeps generating for it up to max_tokens, so /metrics shows it still running and holding cache, and other requests wait."
      suspect: traffic and dense
    mamba-resume-column-off-by-one:
      file: v1/worker/gpu/model_states/mamba_hybrid.py
      old: "(new_req_data.num_computed_tokens - 1) // mamba_block_size"
      new: "new_req_data.num_computed_tokens // mamba_block_size"
      shows: "On the hybrid, a request with a block-aligned prefix-cache hit starts from the wrong recurrent-state block and returns different tokens and log-probabilities from the uncached run."
      suspect: traffic and mtp
    draft-penalty-window-shifted:
      file: v1/worker/gpu/sample/penalties.py
      old: "token_ids_ptr + start_idx + prev_pos + 1)"
      new: "token_ids_ptr + start_idx + prev_pos)"
      shows: "With speculation and penalties, draft positions count the last committed token twice and miss the newest draft, so the tokens chosen break the penalty rule."
      suspect: traffic and mtp
    decode-block-hash-wrong-parent:
      file: v1/core/kv_cache_utils.py
      old: "request.block_hashes[-1] if request.block_hashes else None"
      new: "request.block_hashes[0] if request.block_hashes else None"
      shows: "Blocks filled during decoding are hashed from the wrong parent, so a follow-up prompt that includes the previous answer gets no cache hit past the first prompt, as seen in cached tokens and the prefix-cache counters."
      suspect: traffic and dense
    usage-prompt-counted-per-choice:
      file: entrypoints/openai/completion/serving.py
      old: "\n            num_prompt_tokens += len(prompt_token_ids)"
      new: "\n                num_prompt_tokens += len(prompt_token_ids)"
      shows: "A non-streamed completion with n>1 reports prompt_tokens and total_tokens with the prompt counted n times."
      suspect: traffic and dense
    preempted-then-finished-stays-queued:
      file: v1/core/sched/scheduler.py
      old: "self.waiting.remove_requests(stopped_preempted_reqs)"
      new: "self.waiting.remove_requests(stopped_running_reqs)"
      shows: "When a request is preempted while its final token is in flight, it stays in the waiting queue after finishing and the engine dies on rescheduling it."
      suspect: traffic and dense
    acceptance-seed-by-batch-row:
      file: v1/worker/gpu/spec_decode/rejection_sampler_utils.py
      old: "seed = tl.load(seed_ptr + req_state_idx)"
      new: "seed = tl.load(seed_ptr + req_idx)"
      shows: "With speculation, draft acceptance uses another slot's seed, so a seeded request gives different text depending on its neighbours and on history."
      suspect: traffic and mtp
    min-tokens-one-too-many:
      file: v1/worker/gpu/sample/logit_bias.py
      old: "pos + 1 < min_len"
      new: "pos < min_len"
      shows: "With min_tokens, stop tokens are suppressed one position too long, so the answer is one token longer than it should be."
      suspect: traffic and dense
    mamba-allocated-flag-survives-preemption:
      file: v1/core/single_type_kv_cache_manager.py
      old: "            self._allocated_block_reqs.discard(request_id)\n"
      new: ""
      shows: "On the hybrid, resuming a preempted request trips over its stale allocation flag and the engine dies."
      suspect: traffic and mtp
    priority-heap-not-rebuilt-after-abort:
      file: v1/core/sched/request_queue.py
      old: "if r not in requests_to_remove]\n        heapq.heapify(self._heap)"
      new: "if r not in requests_to_remove]"
      shows: "On the priority server, after a waiting request is aborted the remaining ones can be served out of priority order."
      suspect: traffic and dense
    staged-write-grid-sized-by-last:
      file: v1/worker/gpu/buffer_utils.py
      old: "max(self._staged_write_max_len, n)"
      new: "n"
      shows: "When a prompt of over 1,024 tokens and a shorter one after it are admitted in the same step, the long prompt's tail is never copied to the runner, so it is answered from stale tokens."
      suspect: traffic and dense
    self-preemption-rewinds-loop:
      file: v1/core/sched/scheduler.py
      old: "if victim_index < req_index:"
      new: "if victim_index <= req_index:"
      shows: "When the cache runs out and the lowest-priority request preempts itself, its neighbour is scheduled twice in the step, and the engine dies on an assertion (500s) or loses a block."
      suspect: traffic and dense
    resumed-penalty-counts-skip-boundary-block:
      file: v1/worker/gpu/sample/penalties.py
      old: "if (block_idx + 1) * BLOCK_SIZE >= prompt_len:"
      new: "if block_idx * BLOCK_SIZE >= prompt_len:"
      shows: "After a preemption, a request with frequency or presence penalties forgets the output tokens that share a 1,024-token block with its prompt's end, and repeats tokens it should avoid."
      suspect: traffic and dense
    mamba-skips-last-state:
      file: v1/core/single_type_kv_cache_manager.py
      old: "return num_computed_tokens - 1\n"
      new: "return num_computed_tokens\n"
      shows: "On a prefix-cache hit (or a step ending exactly on a block boundary) the recurrent state block is dropped as unneeded, so tokens and log-probabilities differ from a cold run."
      suspect: traffic and mtp
    insert-resampled-wrong-request:
      file: v1/worker/gpu/spec_decode/rejection_sampler_utils.py
      old: "req_state_idx = tl.load(expanded_idx_mapping_ptr + resample_token_idx)\n"
      new: "req_state_idx = tl.load(expanded_idx_mapping_ptr + req_idx)\n"
      shows: "When greedy and sampled requests decode together, a rejected draft is handled with another request's temperature, so sampled requests keep rejected drafts and greedy ones get garbage tokens."
      suspect: traffic and mtp
    stop-search-window-one-short:
      file: v1/engine/detokenizer.py
      old: "1 - new_char_count - stop_string_len"
      new: "2 - new_char_count - stop_string_len"
      shows: "A stop string whose last character is the first character of a new token is missed, so generation runs past it."
      suspect: traffic and dense
    preempted-slot-not-released:
      file: v1/worker/gpu/model_runner.py
      old: "finished_req_ids = finished_req_ids.union(preempted_req_ids)"
      new: "finished_req_ids.union(preempted_req_ids)"
      shows: "A preempted request keeps its runner slot, so when other requests are admitted ahead of it and all eight slots are held the engine dies with 'No free indices' and clients get 500s."
      suspect: traffic and dense
    lookahead-reserved-from-context:
      file: v1/core/sched/scheduler.py
      old: "                - self.num_sampled_tokens_per_step,\n"
      new: "                - self.num_sampled_tokens_per_step\n                - self.num_lookahead_tokens,\n"
      shows: "With speculation, a request that runs up to the context limit stops being scheduled a few tokens short of it and hangs."
      suspect: traffic and mtp
    prompt-logprobs-redone-on-resume:
      file: v1/worker/gpu/sample/prompt_logprob.py
      old: "includes_prompt & ~resumed_after_prompt"
      new: "includes_prompt"
      shows: "A request with prompt log-probabilities that is preempted while decoding emits them again on resume, so the client gets a list that is too long, or the engine dies on an assertion."
      suspect: traffic and dense
    resumed-lookups-counted-as-new:
      file: v1/core/kv_cache_manager.py
      old: "preempted=request.num_preemptions > 0"
      new: "preempted=request.num_preemptions > 1"
      shows: "The lookup of a request resuming from its first preemption is counted as a new one, so vllm:prefix_cache_queries_total exceeds the prompt tokens sent and hits appear for unique prompts."
      suspect: traffic and dense
    acceptance-draw-shared-across-drafts:
      file: v1/worker/gpu/spec_decode/rejection_sampler_utils.py
      old: "pos = tl.load(pos_ptr + logit_idx)"
      new: "pos = tl.load(pos_ptr + start_idx)"
      shows: "At temperature above 0 all three drafts of a step are tested with one random number, so later drafts are accepted too often and the sampled distribution is skewed toward the drafts."
      suspect: traffic and mtp
    stream-usage-counts-echo:
      file: entrypoints/openai/completion/serving.py
      old: "previous_num_tokens[i] += len(output.token_ids)"
      new: "previous_num_tokens[i] += len(delta_token_ids)"
      shows: "In a stream with echo, usage.completion_tokens also counts the prompt's tokens."
      suspect: traffic and dense
    sampler-state-staged-before-tokens:
      file: v1/worker/gpu/model_runner.py
      old: "            self.req_states.apply_staged_writes()\n            self.model_state.apply_staged_writes()\n            if self.sampler is not None:\n                self.sampler.apply_staged_writes()\n"
      new: "            if self.sampler is not None:\n                self.sampler.apply_staged_writes()\n            self.req_states.apply_staged_writes()\n            self.model_state.apply_staged_writes()\n"
      shows: "A request with a repetition penalty is penalised for the prompt of the previous user of its slot instead of its own, so its tokens are wrong and depend on earlier traffic."
      suspect: traffic and dense
    only-one-skipped-request-requeued:
      file: v1/core/sched/scheduler.py
      old: "self.waiting.prepend_requests(step_skipped_waiting)"
      new: "self.waiting.prepend_request(step_skipped_waiting[0])"
      shows: "When two or more waiting requests are passed over in one step (grammars still compiling), only one goes back to the queue and the others hang for ever."
      suspect: traffic and dense
    min-p-before-temperature:
      file: v1/worker/gpu/sample/sampler.py
      old: "        # Apply temperature in place.\n        self.sampling_states.apply_temperature(\n            logits, expanded_idx_mapping, idx_mapping_np\n        )\n\n        # Apply min_p in place.\n        self.sampling_states.apply_min_p(logits, expanded_idx_mapping, idx_mapping_np)\n"
      new: "        # Apply min_p in place.\n        self.sampling_states.apply_min_p(logits, expanded_idx_mapping, idx_mapping_np)\n\n        # Apply temperature in place.\n        self.sampling_states.apply_temperature(\n            logits, expanded_idx_mapping, idx_mapping_np\n        )\n"
      shows: "With min_p and a temperature other than 1, the cut is made on unscaled probabilities, so tokens below the cut are sampled (temperature below 1) or allowed ones never are (above 1)."
      suspect: traffic and dense
    shared-block-not-refcounted:
      file: v1/core/block_pool.py
      old: "                self.free_block_queue.remove(block)\n            block.ref_cnt += 1\n"
      new: "                self.free_block_queue.remove(block)\n                block.ref_cnt += 1\n"
      shows: "A prefix hit on blocks that a running request still holds takes no reference, so they are freed while in use, and later traffic gives wrong tokens or kills the engine."
      suspect: traffic and dense
    last-draft-inputs-not-updated:
      file: v1/worker/gpu/spec_decode/target_dependent_ar/speculator.py
      old: "if step >= num_speculative_steps - 1:"
      new: "if step >= num_speculative_steps - 2:"
      shows: "The third draft is computed from the second draft's inputs and repeats it, so accepted tokens at position 2 in /metrics fall to almost nothing while the text stays right."
      suspect: traffic and mtp
    stop-trim-keeps-extra-logprob:
      file: v1/engine/output_processor.py
      old: "output.new_logprobs.slice_request(0, num_kept)"
      new: "output.new_logprobs.slice_request(0, num_kept + 1)"
      shows: "When a stop string ends inside a run of accepted drafts in a stream with logprobs, the last chunk's log-probabilities are shifted by one token, giving an error event or wrong values."
      suspect: traffic and mtp
    padded-prompt-tail-overwritten:
      file: v1/worker/gpu/input_batch.py
      old: "first_logit_seq_pos >= prefill_len:"
      new: "first_logit_seq_pos >= prefill_len - 1:"
      shows: "When a cache hit leaves exactly one prompt token to compute, that token is replaced by the slot's stale last sampled token, so the answer differs from the cold one."
      suspect: traffic and mtp
    preempt-keeps-output-placeholders:
      file: v1/core/sched/scheduler.py
      old: "        request.num_output_placeholders = 0\n        request.num_output_placeholder_steps = 0\n        request.num_preemptions += 1"
      new: "        request.num_output_placeholder_steps = 0\n        request.num_preemptions += 1"
      shows: "When a decoding request is preempted with a step in flight, junk tokens enter its context just after it resumes, so its later tokens and log-probabilities are wrong."
      suspect: traffic and mtp
    block-hash-omits-last-token:
      file: v1/core/kv_cache_utils.py
      old: "request._all_token_ids, start_token_idx, end_token_idx"
      new: "request._all_token_ids, start_token_idx, end_token_idx - 1"
      shows: "A prompt that differs from a cached one only in the last token of a block reuses the other prompt's cache and gets its log-probabilities and continuation."
      suspect: traffic and dense
    batch-prefill-length-is-prompt-length:
      file: v1/worker/gpu/model_runner.py
      old: "prefill_len_np = self.req_states.prefill_len.np[idx_mapping_np]"
      new: "prefill_len_np = self.req_states.prompt_len.np[idx_mapping_np]"
      shows: "A preempted request that resumes with its whole prompt cached replays stale input ids in place of its own output when no other prefill shares the step, and continues wrongly."
      suspect: traffic and dense
    logits-processors-short-circuited:
      file: v1/worker/gpu/sample/sampler.py
      old: "may_mask |= processor.add_request(req_idx, sampling_params)"
      new: "may_mask = may_mask or processor.add_request(req_idx, sampling_params)"
      shows: "A request that combines two logit controls (top_p or top_k with logit_bias, or logit_bias with penalties or bad_words) has the later ones ignored or taken from the slot's previous request."
      suspect: traffic and dense
    stop-string-trims-its-own-tokens:
      file: v1/engine/detokenizer.py
      old: "stop_end += len(stop_string)"
      new: "stop_end += 1"
      shows: "When an excluded stop string spans several tokens accepted in one step, the tokens that complete it go missing from token_ids, logprobs and usage.completion_tokens."
      suspect: traffic and mtp
    clipped-drafts-keep-one-too-many:
      file: v1/core/sched/scheduler.py
      old: "spec_token_ids[:num_scheduled_spec_tokens]"
      new: "spec_token_ids[: num_scheduled_spec_tokens + 1]"
      shows: "When a speculative step is clipped to one or two drafts, as at the end of the context, the engine fails an assertion and all requests get errors."
      suspect: traffic and mtp
    new-blocks-dropped-if-any-group-empty:
      file: v1/core/kv_cache_manager.py
      old: "all(len(group) == 0 for group in groups)"
      new: "any(len(group) == 0 for group in groups)"
      shows: "When decoding crosses a block boundary and the attention and state groups allocate in different steps, the worker never learns of the new blocks and the output goes wrong."
      suspect: traffic and mtp
    padded-prompt-tail-runs-as-prefill:
      file: v1/worker/gpu/model_runner.py
      old: "(num_new_tokens == 1) &"
      new: "(num_scheduled_tokens == 1) &"
      shows: "When a cache hit leaves exactly one prompt token, its three padding drafts are absorbed into the recurrent state, so tokens and log-probabilities after the first differ from the cold run."
      suspect: traffic and mtp
    prompt-logprobs-ignore-chunk-offset:
      file: v1/worker/gpu/sample/prompt_logprob.py
      old: "target_pos = num_computed_tokens + 1 + block"
      new: "target_pos = 1 + block"
      shows: "When a prompt is prefilled in more than one chunk, prompt log-probabilities after the first chunk score the wrong tokens, and echo with logprobs fails."
      suspect: traffic and dense
    second-draft-input-ignores-stride:
      file: v1/worker/gpu/spec_decode/target_dependent_ar/speculator.py
      old: "draft_tokens_ptr + req_idx * draft_tokens_stride"
      new: "draft_tokens_ptr + req_idx"
      shows: "With several requests decoding together, all but the first feed the wrong token to the second draft step, so accepted tokens at draft positions 1 and 2 fall at /metrics."
      suspect: traffic and mtp
    stream-offsets-shared-between-choices:
      file: entrypoints/openai/completion/serving.py
      old: "initial_text_offset=next_text_offsets[i]"
      new: "initial_text_offset=next_text_offsets[prompt_idx]"
      shows: "In a stream with n above 1 and logprobs, later choices get text_offset values that follow another choice's text."
      suspect: traffic and dense
    state-admission-forgets-draft-blocks:
      file: v1/core/single_type_kv_cache_manager.py
      old: "physical_block_cap += self.num_speculative_blocks"
      new: "physical_block_cap += 1"
      shows: "When a request is admitted to a nearly full cache, too few state blocks are counted, allocation raises, and the engine dies instead of queueing it."
      suspect: traffic and mtp
    history-length-advances-by-one:
      file: v1/worker/gpu/input_batch.py
      old: "total_len + num_sampled)"
      new: "total_len + 1)"
      shows: "After a step that accepts drafts, the worker's token history loses tokens, so bad_words of several tokens can still be generated."
      suspect: traffic and mtp
    min-tokens-restarts-after-preemption:
      file: v1/worker/gpu/sample/logit_bias.py
      old: "req_states.prompt_len.np"
      new: "req_states.prefill_len.np"
      shows: "A request with min_tokens that is preempted counts its minimum again from the point of resumption, so it runs past the stop token at which it should end."
      suspect: traffic and dense
    verification-skips-top-k-top-p:
      file: v1/worker/gpu/spec_decode/rejection_sampler.py
      old: "            seq_lens_upper_bound_np,\n        )"
      new: "            seq_lens_upper_bound_np,\n            skip_top_k_top_p=True,\n        )"
      shows: "In speculative steps top_k and top_p are not applied, so tokens after the first can fall outside the allowed set."
      suspect: traffic and mtp
    logprob-rows-not-cut-to-request:
      file: v1/engine/logprobs.py
      old: "        token_ids, logprobs = token_ids[:, :width], logprobs[:, :width]\n"
      new: ""
      shows: "When a neighbour in the batch asks for more logprobs, a request gets the wrong token strings in logprobs for the later tokens of each multi-token step."
      suspect: traffic and mtp
    cached-blocks-freed-to-queue-front:
      file: v1/core/block_pool.py
      old: "append_n(blocks_to_evict_last)"
      new: "prepend_n(blocks_to_evict_last)"
      shows: "Freshly cached blocks are reused first, so a prompt repeated after one unrelated request misses the prefix cache though it had room, as the hit counters show."
      suspect: traffic and dense
    resample-applies-temperature-twice:
      file: v1/worker/gpu/spec_decode/rejection_sampler_utils.py
      old: "APPLY_TEMPERATURE=False"
      new: "APPLY_TEMPERATURE=True"
      shows: "At a temperature other than 0 or 1, recovered and bonus tokens are drawn at the square of the temperature, so sampled tokens follow the wrong distribution."
      suspect: traffic and mtp
    priority-victim-stays-in-batch:
      file: v1/core/sched/scheduler.py
      old: "restored = num_scheduled_tokens.pop(preempted_req_id)"
      new: "restored = num_scheduled_tokens[preempted_req_id]"
      shows: "When a full cache makes a request preempt an earlier, less urgent one already scheduled in that step, the engine crashes and all requests get errors."
      suspect: traffic and dense
    repetition-misses-largest-pattern:
      file: v1/core/sched/utils.py
      old: "max_pattern_size + 1,"
      new: "max_pattern_size,"
      shows: "With repetition_detection, a loop whose period equals max_pattern_size is not detected, and the request ends with length instead of repetition."
      suspect: traffic and dense
    junction-relative-to-hit:
      file: v1/core/kv_cache_manager.py
      old: "num_new_computed_tokens + num_uncached if num_uncached else 0"
      new: "num_uncached if num_uncached else 0"
      shows: "A shared prefix that extends an already cached shorter one never gets its recurrent state cached, so later siblings hit only the shorter prefix."
      suspect: traffic and mtp
    prompt-logprobs-chunk-rows:
      file: v1/worker/gpu/sample/prompt_logprob.py
      old: "rows = slice(start_idx + block_start, start_idx + block_start + num_logits)"
      new: "rows = slice(block_start, block_start + num_logits)"
      shows: "Prompt log-probabilities are wrong or uninitialised (or the request fails) when one step holds more than 1,024 tokens."
      suspect: traffic and mtp
    drafts-survive-preemption:
      file: v1/core/sched/scheduler.py
      old: "        if request.spec_token_ids:\n            request.spec_token_ids = []\n        # Async scheduling: mark"
      new: "        # Async scheduling: mark"
      shows: "A request preempted during decode and re-prefilled in exactly two chunks gets its old draft slots appended to the last chunk, corrupting its recurrent state and its later tokens."
      suspect: traffic and mtp
    thinking-end-marker-not-reset:
      file: v1/worker/gpu/sample/thinking_budget.py
      old: "            self.cached_last_end.index_fill_(0, idx, -1)\n"
      new: ""
      shows: "thinking_token_budget is ignored for a request that reuses the slot of an earlier budgeted request whose reasoning ended at a later position than the new one starts."
      suspect: traffic and dense
    prompt-logprobs-lost-on-one-token-tail:
      file: v1/worker/gpu/sample/prompt_logprob.py
      old: "            if prompt_logprobs_list:\n                # Merge"
      new: "            if logprobs is not None and prompt_logprobs_list:\n                # Merge"
      shows: "When the last prefill chunk is exactly one token (a lone prompt of 513 or 1,025 tokens), all prompt log-probabilities are missing, and echo with logprobs errors."
      suspect: traffic and dense
    min-tokens-misses-eos:
      file: v1/worker/gpu/sample/logit_bias.py
      old: "        stop_token_ids = sampling_params.all_stop_token_ids\n"
      new: "        stop_token_ids = sampling_params.stop_token_ids\n"
      shows: "min_tokens no longer suppresses the EOS token, so a request can end with 'stop' before min_tokens."
      suspect: traffic and dense
    stream-echo-flag-per-prompt:
      file: entrypoints/openai/completion/serving.py
      old: "if request.echo and not has_echoed[i]:"
      new: "if request.echo and not has_echoed[prompt_idx]:"
      shows: "A streamed completion with echo and n>1 echoes the prompt for the first choice only (with several prompts, some choices lose or repeat it)."
      suspect: traffic and dense
