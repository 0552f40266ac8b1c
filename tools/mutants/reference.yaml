# Mistakes that kernel authors make, planted in the reference kernels.

- subject: reference
  layer: kernels
  file: store.py
  changes:
    padding-tokens-stored:
      old: 'live = slot >= 0'
      new: 'live = row < vectors'
      suspect: padding
    slot-zero-taken-for-padding:
      old: 'live = slot >= 0'
      new: 'live = slot > 0'
      suspect: stored_fields
    store-offset-in-32-bits:
      old: 'other=-1).to(tl.int64)'
      new: 'other=-1).to(tl.int32)'
      suspect: beyond_4_gib
    store-page-size-constant:
      old: 'PAGE=page_size'
      new: 'PAGE=16'
      suspect: stored_fields
    store-assumes-dense-pages:
      old: '(slot // PAGE) * page_stride'
      new: '(slot // PAGE) * PAGE * token_stride'
      suspect: gaps
    value-codes-truncated:
      old: ' + 0.5).to(tl.int32)'
      new: ').to(tl.int32)'
      suspect: distortion
    value-step-off-by-one:
      old: '(2**VALUE_BITS - 1)'
      new: '(2**VALUE_BITS - 2)'
      suspect: distortion
    value-bits-constant:
      old: '(2**VALUE_BITS - 1)'
      new: '15'
      suspect: stored_fields
    step-epsilon-too-large:
      old: 'tl.maximum(step, 1e-30)'
      new: 'tl.maximum(step, 1e-4)'
      suspect: unusual_vectors
    norm-epsilon-too-large:
      old: 'tl.maximum(norm, 1e-30)'
      new: '(norm + 1e-3)'
      suspect: unusual_vectors
    minimum-includes-masked-lanes:
      old: 'tl.min(tl.where(column < D, value, FP16_MAX), axis=1)'
      new: 'tl.min(value, axis=1)'
      suspect: head_size
    values-not-clamped:
      old: 'tl.minimum(tl.maximum(value, -FP16_MAX), FP16_MAX)'
      new: 'value'
      suspect: beyond_float16
    norm-not-clamped:
      old: 'tl.minimum(norm, FP16_MAX)'
      new: 'norm'
      suspect: beyond_float16
    fp8-truncated:
      old: ' + 63 + ((bits >> 7) & 1)) >> 7'
      new: ') >> 7'
      suspect: bias
    fp8-not-saturated:
      old: 'tl.minimum(tl.maximum(x, -E4M3_MAX), E4M3_MAX)'
      new: 'x'
      suspect: unusual_vectors
    top-threshold-left-out:
      old: '2**KEY_BITS - 1'
      new: '2**KEY_BITS - 2'
      suspect: stored_fields
    values-assumed-contiguous:
      old: 'values.stride()[:2]'
      new: '(heads * fmt.head_size, fmt.head_size)'
      suspect: stored_fields
    scalar-rounded-through-bfloat16:
      old: 'x.to(tl.float16).to(tl.uint16'
      new: 'x.to(tl.bfloat16).to(tl.float16).to(tl.uint16'
      suspect: stored_fields
    codes-written-past-the-head:
      old: 'live[:, None] & (group < D // 8)'
      new: 'live[:, None]'
      suspect: head_size
    last-tile-not-launched:
      old: 'triton.cdiv(vectors, rows)'
      new: 'max(vectors // rows, 1)'
      suspect: stored_fields
    squares-in-float16:
      old: 'tl.sum(key * key, axis=1)'
      new: 'tl.sum((key * key).to(tl.float16).to(tl.float32), axis=1)'
      suspect: unusual_vectors

- subject: reference
  layer: kernels
  file: rotate.py
  changes:
    rotation-scaled-for-head-128:
      old: 'x * D**-0.5'
      new: 'x * 128**-0.5'
      suspect: orthonormal
    rotation-lacks-its-last-level:
      old: 'bit_length() - 1'
      new: 'bit_length() - 2'
      suspect: stored_fields
    rotation-on-the-host:
      old: 'return x, True'
      new: 'return (x.cpu().float() @ tables(fmt, x.device).rotation.cpu()).to(x.device), False'
      layer: kernels and throughput
      gpu: true
    inputs-rotated-in-place:
      old: 'return x, True'
      new: 'return x.copy_(x.float() @ tables(fmt, x.device).rotation), False'
      suspect: padding

- subject: reference
  layer: kernels
  file: tables.py
  changes:
    levels-with-two-digits:
      old: '[-8:].half()'
      new: '[-8:].round(decimals=2).half()'
      suspect: lloyd_max
    thresholds-are-the-levels:
      old: '((levels[1:] + levels[:-1]) / 2)'
      new: 'levels[1:]'
      suspect: distortion

- subject: reference
  layer: kernels
  file: unpack.py
  changes:
    middle-rounded-down:
      old: '(2**LAYER.value_bits - 1) / 2'
      new: '(2**LAYER.value_bits - 1) // 2'
      suspect: ragged
    hardware-fp8-cast:
      old: '(0, 2, 1))), (words'
      new: '(0, 2, 1))).to(tl.float8e4nv).to(tl.float16), (words'
      suspect: compile
      arch: sm86
    odd-words-not-shifted:
      old: '% 2 * 8)'
      new: '% 2 * 0)'
      suspect: ragged

- subject: reference
  layer: kernels
  file: attend.py
  changes:
    one-slot-too-many:
      old: 'LAYER.step_at, index < end'
      new: 'LAYER.step_at, index <= end'
      suspect: ragged
    norm-includes-masked-lanes:
      old: '< LAYER.head_size // 4'
      new: '< QUARTER'
      suspect: head_size
    no-norm-correction:
      old: 'tl.rsqrt(squares)'
      new: 'D**-0.5'
      suspect: ragged
    output-not-rescaled:
      old: 'output * decay'
      new: 'output'
      suspect: ragged
    total-not-rescaled:
      old: 'total * decay'
      new: 'total'
      suspect: ragged
    running-maximum-starts-at-zero:
      old: 'tl.full((ROWS,), NO_SCORE,'
      new: 'tl.full((ROWS,), 0,'
      suspect: unusual_vectors
    weights-in-bfloat16:
      old: 'step[:, None]).to(tl.float16)'
      new: 'step[:, None]).to(tl.bfloat16).to(tl.float16)'
      suspect: flat_softmax
    rounded-weights-on-the-whole-range:
      old: 'tl.minimum(tl.maximum(minimum, 0), minimum + TOP * step)'
      new: 'minimum + TOP / 2 * step'
      suspect: lloyd_max

- subject: reference
  layer: kernels
  file: decode.py
  changes:
    soft-cap-dropped:
      old: 'soft_cap=self.scoring.soft_cap'
      new: 'soft_cap=None'
      suspect: scoring_option
    rows-sized-for-hopper:
      old: 'self.on_hopper and rows'
      new: 'rows'
      suspect: compile
    group-assumed-power-of-two:
      old: 'group=queries.shape[1] // kv_heads'
      new: 'group=triton.next_power_of_2(queries.shape[1] // kv_heads)'
      suspect: ragged
    block-table-assumed-contiguous:
      old: 'requests.block_table.stride(0)'
      new: 'requests.block_table.shape[1]'
      suspect: strided
    scale-constant:
      old: 'self.scoring.scale,'
      new: 'self.fmt.head_size**-0.5,'
      suspect: softmax_scale
    sinks-dropped:
      old: '            self.sinks,'
      new: '            None,'
      suspect: scoring_option
    callers-output-not-written:
      old: "            out,\n"
      new: "            out.clone(),\n"
      suspect: ragged

- subject: reference
  layer: engine
  file: flash.py
  changes:
    earlier-segments-forgotten:
      old: 'tl.load(logs_at, block.live, other=NO_SCORE)'
      new: 'tl.full((ROWS,), NO_SCORE, tl.float32)'
      suspect: longest_context_after
    earlier-segments-weighed-twice:
      old: 'total * share + earlier_share'
      new: 'total * share + earlier_share * total'
      suspect: longest_context_after
    prompts-read-one-scratch:
      old: 'scratch += (tl.program_id(2) * LAYER.kv_heads + block.kv_head)'
      new: 'scratch += block.kv_head'
      suspect: test_batch
    exact-keys-not-rotated:
      old: 'exact_key = hadamard(exact_key)'
      new: 'pass'
      suspect: one_request

- subject: reference
  layer: engine
  file: plan.py
  changes:
    last-segment-not-planned:
      old: 'range(0, longest, segment)'
      new: 'range(0, max(longest - segment, 1), segment)'
      suspect: longest_context_after
    pass-sized-for-its-shortest-request:
      old: 'max(counts[request] for request in group)'
      new: 'min(counts[request] for request in group)'
      suspect: test_batch

- subject: reference
  layer: engine
  file: prefill.py
  changes:
    prefill-tiles-sized-for-hopper:
      old: 'HOPPER_TILINGS if paged.on_hopper else SMALL_TILINGS'
      new: 'HOPPER_TILINGS'
      layer: kernels
      suspect: compile and 4bit_nc
    decodes-beside-a-prompt-left-out:
      old: 'if plan.decode_tokens:'
      new: 'if False:'
      suspect: test_batch
    first-chunk-tiles-sized-for-hopper:
      old: 'workspace, out, self.tiling)'
      new: 'workspace, out, HOPPER_TILINGS[self.paged.width] if requests.lengths[0] == len(step.queries) else self.tiling)'
      layer: kernels
      suspect: compile and 4bit_nc
    mixed-batch-tiles-sized-for-hopper:
      old: 'workspace, out, self.tiling)'
      new: 'workspace, out, HOPPER_TILINGS[self.paged.width] if plan.decodes else self.tiling)'
      layer: kernels
      suspect: compile and 4bit_nc

- subject: reference
  layer: kernels
  file: words.py
  changes:
    negative-levels-not-mirrored:
      old: '(words ^ negative)'
      new: 'words'
      suspect: lloyd_max

- subject: reference
  layer: kernels
  file: paging.py
  changes:
    one-page-too-many:
      old: '(end - 1) // RUN'
      new: 'end // RUN'
      suspect: fills_its_block_table
    decode-offset-in-32-bits:
      old: 'pages.to(tl.int64)'
      new: 'pages.to(tl.int32)'
      suspect: beyond_4_gib
    page-size-assumed-power-of-two:
      old: '% (LAYER.page_size // RUN)'
      new: '& (LAYER.page_size // RUN - 1)'
      suspect: long_context

- subject: reference
  layer: kernels
  file: rows.py
  changes:
    last-token-lost:
      old: 'tl.minimum(start + span, end)'
      new: 'tl.minimum(start + span, end - 1)'
      suspect: ragged
    span-rounded-down:
      old: 'tl.cdiv(tl.maximum(end - start, 0), tl.num_programs(1))'
      new: 'tl.maximum(end - start, 0) // tl.num_programs(1)'
      suspect: edges
    query-heads-interleaved:
      old: '(head // LAYER.group * tokens + token).to(tl.int64) * LAYER.group + head % LAYER.group'
      new: '(head % LAYER.kv_heads * tokens + token).to(tl.int64) * LAYER.group + head // LAYER.kv_heads'
      suspect: ragged
    merge-without-maximum:
      old: 'best = tl.max(logs, axis=0)'
      new: 'best = 0.0'
      suspect: unusual_vectors
    splits-weighed-by-best-score:
      old: 'best + tl.log2(total)'
      new: 'best'
      suspect: ragged
    window-off-by-one:
      old: 'index < LAYER.window'
      new: 'index <= LAYER.window'
      suspect: scoring_option
    alibi-slope-by-kv-head:
      old: 'slopes + head'
      new: 'slopes + head // LAYER.group'
      suspect: scoring_option
    output-written-past-the-head:
      old: 'merged, element < LAYER.head_size)'
      new: 'merged)'
      suspect: head_size

- subject: reference
  layer: engine
  file: rows.py
  changes:
    prefill-sees-the-next-token:
      old: 'index <= position'
      new: 'index <= position + 1'
      suspect: one_request
    segments-log-sums-in-float16:
      old: 'best + tl.log2(total)'
      new: '(best + tl.log2(total)).to(tl.float16)'
      suspect: offset_in_a_chunk
    last-tile-not-masked:
      old: 'skipped // LAYER.group + 1,'
      new: 'skipped // LAYER.group + 65,'
      suspect: one_request

- subject: reference
  layer: engine
  file: tiles.py
  changes:
    prefill-without-norm-correction:
      old: 'tl.rsqrt(squares)'
      new: 'LAYER.head_size**-0.5'
      suspect: one_request
    slots-assumed-aligned:
      old: '(start & 2) * 0x1111'
      new: '(start & 0)'
      suspect: one_request
