"""Is an engine step right? If not, which known way of being wrong is it?"""

import torch
from torch import Tensor

from reference_kernels import oracle
from tqconf.attention.checks.output import Deviation, deviation, expect
from tqconf.attention.checks.samples import expect_sample, is_large, sampled_tokens
from tqconf.attention.checks.slots import assert_stored
from tqconf.attention.engine_driver import EngineDriver, Step, StepRow
from tqconf.attention.offset_inputs import OFFSET_HINT
from tqconf.outcomes.measurements import assert_at_most

STORED_TOKENS = 4096  # that are checked at once, which bounds the memory


def _deviation(step: Step, row: StepRow, *, with_context: bool = True) -> Deviation:
    """Compare a row with the oracle. A backend may read the new tokens raw or from the cache, so the closer counts."""
    first_slot = 0 if with_context else row.cached
    if is_large(row):
        tokens = sampled_tokens(row)
        deviations = [deviation(row.output[tokens], one) for one in expect_sample(step, row, tokens, first_slot)]
        return min(deviations, key=lambda d: d.excess)
    keys, values = oracle.decode(row.context[first_slot:], step.format)

    def with_raw(stored: Tensor, raw: Tensor) -> Tensor:
        return torch.cat([stored[: -len(raw)], raw.double()])

    readings = [(keys, values), (with_raw(keys, row.keys), with_raw(values, row.values))]
    expectations = [expect(row.queries, *reading, step.layer, common=step.common) for reading in readings]
    return min((deviation(row.output, one) for one in expectations), key=lambda d: d.excess)


def _right_in(control: Step, row: StepRow) -> bool:
    return all(_deviation(control, other).acceptable for other in control.rows if other.request == row.request)


def _diagnose(step: Step, row: StepRow) -> tuple[str, str]:
    """Find the symptom and a hint, from what the output equals and from rerunning the step with one thing changed."""
    if row.cached and (blind := _deviation(step, row, with_context=False)).acceptable:
        hint = f"the output equals attention with no context ({blind.error:.1g})"
        if step.replayed and len(row.queries) > 1 and _right_in(step.rerun(eager=True, host_slack=0), row):
            return "replay-drops-context", hint
        in_eager_batch = not step.replayed and len(step.rows) > 1
        if in_eager_batch and _right_in(step.rerun(only=row.request, eager=True, host_slack=0), row):
            return "batch-drops-context", f"{hint}, and is right when the request runs alone"
        return "drops-context", hint
    if step.host_slack and _right_in(step.rerun(host_slack=0), row):
        hint = f"it is right when the host's lengths are exact, not {step.host_slack} too long"
        beside_prompt = any(other.prefilling for other in step.rows)
        return "mixed-batch-follows-host-lengths" if beside_prompt else "follows-host-lengths", hint
    if step.replayed and _right_in(step.rerun(eager=True), row):
        return "replay-differs", "it is right without the graph"
    return "mismatch", "" if step.common is None else OFFSET_HINT


def assert_matches_oracle(step: Step) -> None:
    """Check that the step stored its new tokens, and that each request attended to all of its own tokens."""
    for row in step.rows:
        new = (part.split(STORED_TOKENS) for part in (row.context[row.cached :], row.keys, row.values))
        for slots, keys, values in zip(*new, strict=True):
            assert_stored(slots, keys, values, step.format)
        found = _deviation(step, row)
        symptom, hint = ("mismatch", "") if found.acceptable else _diagnose(step, row)
        where = f"{row.cached} cached + {len(row.queries)} new tokens" + (f" in layer {row.layer}" if row.layer else "")
        found.check(symptom, "; ".join(filter(None, [where, hint])))
        if is_large(row):  # a tile that was skipped may lie between the samples
            blank = ~(row.output.isfinite().all(-1) & row.output.any(-1))
            assert_at_most("output rows that are zero or not finite", int(blank.sum()), 0, "mismatch", where)


def assert_replay_matches_oracle(engine: EngineDriver, new_tokens: list[int]) -> None:
    """Run and check a step of decodes, which has to come from a graph if the build's graph mode has full ones."""
    step = engine.step(new_tokens)
    assert_matches_oracle(step)
    engine.require_replay(step)
