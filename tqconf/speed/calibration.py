"""Derive floors from the speeds that a run has measured."""

import datetime
from collections.abc import Iterable

from tqconf.report.model import Result
from tqconf.spec.floors import SLOWER, SLOWER_WITH_BALLAST, TOKENS_PER_SECOND, SpeedFloor


def floors_of(results: Iterable[Result], share: float | None = None) -> list[SpeedFloor]:
    """Return a floor for each speed that these results have: at this share of it, or as close as its noise allows.

    A case with several workloads has each one's name before the unit.
    """
    floors = []
    for result in results:
        own_share = share or (SLOWER_WITH_BALLAST if "ballast" in result.facts else SLOWER)
        for name, speed in result.speeds.items():
            if name.endswith(TOKENS_PER_SECOND):
                floor = SpeedFloor(
                    card=result.facts["card"],
                    recipe=result.facts["recipe"],
                    workload=name.removesuffix(TOKENS_PER_SECOND).strip() or result.facts["workload"],
                    tokens_per_second=float(f"{own_share * speed:.4g}"),
                    source=f"{own_share:.0%} of {speed:g}, measured on {datetime.date.today()}",
                )
                floors.append(floor)
    return floors
