# Where mechanical mutants of vLLM 0.35.0 are made. A mutant is named by its file, line and kind, and by its number there.

files:
  backend:
    path: v1/attention/backends/turboquant_attn.py
    suspect: test_one_request or test_batch or test_two_layers
  store:
    path: v1/attention/ops/triton_turboquant_store.py
    suspect: test_stored_fields or test_padding
  decode:
    path: v1/attention/ops/triton_turboquant_decode.py
    suspect: test_one_request or test_ragged_batch

# Conditions that never hold on an NVIDIA GPU from Ampere on, and the functions that run only under them.
never:
  - self._soa_store
  - self._use_flydsl
  - not _HAS_FLASH_ATTN
  - self.fa_version is None
  - _soa_imports
  - _max_capture_batch_size
  - _dispatch_decode_soa

only on sm86: []

# Of the 150 mutants that were drawn with seed 0, these six change a result and fail no case:
#
# backend:119-drop-1      A loop never ends, so the run ends by its time limit, and never passes.
# backend:621-bound-1     It cuts the lengths on the device, which this path reads only if vLLM passes none on the host.
# store:115-bound-1, store:301-bound-1
#                         With a head size such as 96, one more byte is written, which the scale or the norm overwrites.
# decode:367-bound-1      A token's dequantized key spills into the next token's. On a GPU the two writes would race,
#                         but the CPU runs them in order.
# backend:258-constant-1  It reserves twice the workspace, so the cache is smaller and every answer stays right.
#
# Two other kinds of change are known to pass. One is a kernel that reads an unused slot, clamps its NaN to a finite value
# and gives it no weight. The other rounds the scores of rotated keys to the layer's dtype, which is no larger an error
# than rounding a key's norm.

# Mutants that do not count, each with its reason. They are run all the same, and no case may fail on them.
change no result:
  backend:165-constant-4: The kernel block size 128 becomes 129, so vLLM splits such blocks into blocks of 64.
  backend:254-drop-1: The room for a long chunk is also reserved without chunked prefill, which mends a known fault.
  backend:512-bound-1: A store of no tokens goes on to launch an empty grid.
  backend:604-bound-1: It shortens a copy of the slots, which decode never reads.
  backend:606-operator-1: It shortens a copy of the query starts, which decode never reads.
  backend:670-operator-1: The branch is for an output of two dimensions, and vLLM's layer always passes three.
  backend:670-drop-1: The branch is for an output of two dimensions, and vLLM's layer always passes three.
  backend:836-bound-2: A slice of at least two lengths ends one early, and the kernel takes only its address.
  backend:1014-constant-1: The block table's stride is multiplied by the request's index, which is always 0 here.
  backend:1040-swap-1: The two dimensions of a transpose change places.
  decode:102-drop-1: An empty split writes a partial result, which the second stage passes over by the same test.
  decode:145-constant-1: Tokens past the split's end get block 1, and every load for them is masked.
  decode:196-constant-1: Masked lanes get the centroid 1, and are masked again before each sum.
  decode:242-operator-1: Masked lanes get other value bits, and have no weight or are not stored.
  decode:248-constant-1: Masked lanes get other value bits, and have no weight or are not stored.
  decode:254-constant-1: Tokens past the split's end get another scale, and have no weight.
  decode:359-operator-2: The request's index is subtracted, and it is always 0 in this kernel.
  decode:372-constant-1: Masked lanes get another key, and are not stored.
  decode:399-operator-2: 1e-16 is subtracted from a squared norm near 1, which float32 does not resolve.
  decode:438-constant-2: Masked lanes get other value bits, and are not stored.
  decode:482-drop-1: A few integers are computed again at each call.
  decode:603-constant-1: The buffer for one float per request and head, which nothing reads, is allocated anew.
  store:53-swap-1: The arguments of a minimum change places.
  store:292-bound-1: At a tie the search's upper end moves, and its lower end, which is the result, stays the same.
  store:379-bound-1: Both branches give 1 for a head size of 8.
  store:419-swap-1: A contiguous tensor gets another shape, and the kernel takes only its address.
