"""Is this the cache that the model and preset call for?"""

from reference_kernels.formats import SlotFormat
from tqconf.outcomes.errors import Violation
from tqconf.outcomes.measurements import assert_at_least, assert_at_most, assert_within, note
from tqconf.spec.models import attention_heads, layer_types
from tqconf.spec.planning import PLANNED_BYTES, PLANNED_CONTEXT, CachePlan, PlanRequest

BOUNDARY_LAYERS = 2  # at each end of a dense model, where keys have their largest bias


def _expected_kinds(request: PlanRequest) -> dict[int, str]:
    types = layer_types(request.model, request.depth)
    boundary = 0 if "recurrent" in types.values() else BOUNDARY_LAYERS

    def kind(index: int, layer_type: str) -> str:
        if layer_type == "recurrent":
            return layer_type
        inner = boundary <= index <= max(types) - boundary
        return "turboquant" if inner and index not in request.unquantized_layers else "float"

    return {index: kind(index, layer_type) for index, layer_type in types.items()}


def _token_bytes(request: PlanRequest, kind: str) -> int:
    """Return the bytes that one token takes in one full-attention layer, on one GPU."""
    _, kv_heads, head_dim = attention_heads(request.model)
    slot = SlotFormat.of(request.preset, head_dim).size if request.preset and kind == "turboquant" else 4 * head_dim
    return max(kv_heads // request.tensor_parallel, 1) * slot


def assert_layers(plan: CachePlan, request: PlanRequest) -> None:
    for index, expected in _expected_kinds(request).items():
        found = plan.layers[index].kind if index in plan.layers else "no"
        if found != expected:
            raise Violation("wrong-layers", f"layer {index} has a {found} cache, not a {expected} one")


def assert_pages_hold_slots(plan: CachePlan, request: PlanRequest) -> None:
    drafter_layers = {f"{index} of the drafter": layer for index, layer in enumerate(plan.drafter_layers)}
    for index, layer in [*plan.layers.items(), *drafter_layers.items()]:
        if layer.kind == "turboquant":
            slots = layer.block_tokens * _token_bytes(request, layer.kind)
            assert_within(f"bytes in a block of layer {index}", layer.content_bytes, slots, 0, "wrong-page")
        assert_at_least(f"bytes in a page of layer {index}", layer.page_bytes, layer.content_bytes, "wrong-page")


def assert_capacity(plan: CachePlan, request: PlanRequest) -> None:
    """Check that a request takes little more than its tokens' slots and its recurrent states.

    A hybrid's page is about one state. Each attention layer may leave its last page nearly empty, and each recurrent
    layer may bring a filler that evens out the groups: one state for each layer. 2% covers aligning the page.
    Each draft token needs a state of its own, so that a rejected one can be taken back, and so does a cached prefix.
    """
    layers = [*plan.layers.values(), *plan.drafter_layers]
    states = [layer.content_bytes for layer in layers if layer.kind == "recurrent"]
    copies = 1 + request.drafts
    kinds = [layer.kind for layer in layers if layer.kind != "recurrent"]
    needed = copies * sum(states) + PLANNED_CONTEXT * sum(_token_bytes(request, kind) for kind in kinds)
    unquantized = copies * sum(states) + PLANNED_CONTEXT * len(kinds) * _token_bytes(request, "float")
    taken = PLANNED_BYTES / plan.tokens * PLANNED_CONTEXT

    note("capacity over an unquantized cache", f"{unquantized / taken:.2f}, of a possible {unquantized / needed:.2f}")
    what = "bytes that a request takes over those it needs"
    padding = len(layers) * max(states, default=0) + (sum(states) if request.prefix_caching else 0)
    assert_at_most(what, taken / needed, 1.02 + padding / needed, "wasted-pages")
    assert_at_least(what, taken / needed, 1 - 1e-6, "wrong-page")


def assert_plan(plan: CachePlan, request: PlanRequest) -> None:
    assert_layers(plan, request)
    assert_pages_hold_slots(plan, request)
    assert_capacity(plan, request)
