"""TurboQuant: a verify step takes the host's upper bound on a request's length for its exact length.

Under async scheduling, `seq_lens_cpu_upper_bound` assumes that every draft token was accepted, and only `seq_lens` on
the device is exact. After a rejection, the backend's tokens therefore attend to positions that come after their own.
"""

from tqconf.scripts.parts.layer import OneLayer
from tqconf.scripts.parts.positions import positions_seen
from tqconf.scripts.parts.refusal import unless_refused
from tqconf.scripts.parts.speculation import speculating_config
from tqconf.scripts.parts.verdict import control, judge


def test_verify_step_after_rejected_drafts() -> None:
    if not speculating_config("auto").scheduler_config.async_scheduling:
        raise RuntimeError("async scheduling is off with an unquantized cache too")
    layer = unless_refused(lambda: OneLayer(speculating_config("turboquant_4bit_nc")))
    if layer is None:
        return
    layer.step(range(24))
    first = range(24, 28)
    control(positions_seen("A verify step whose length the host knows", layer.step(first), first))

    # Two of its three drafts are rejected. Without async scheduling, the host would know that in time.
    second = range(26, 30)
    excess = 2 if layer.config.scheduler_config.async_scheduling else 0
    alone = layer.step(second, host_excess=excess)
    beside_a_prompt = layer.step(second, range(12), host_excess=excess)[: len(second)]

    judge(
        positions_seen(f"The next one, with the host's bound {excess} too high", alone, second),
        positions_seen("The same, in a batch with a prompt", beside_a_prompt, second),
    )
