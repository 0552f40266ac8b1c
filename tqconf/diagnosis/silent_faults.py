"""The faults that a clean log cannot rule out."""

from tqconf.diagnosis import Diagnosis
from tqconf.spec.catalog import faults


def silent_faults(found: Diagnosis) -> list[str] | None:
    """Return the faults that leave no line and that a clean log's settings reach, or None if it does not show those."""
    silent = [fault for fault in faults().values() if fault.blames_turboquant and not (fault.log or fault.first_error)]
    silent = [fault for fault in silent if found.engine and fault.can_be_in(found.engine.name)]
    if found.status != "clean" or not silent or found.cache.turboquant is False:
        return []
    if found.conditions is None:
        return None
    met = {name for name, is_met in found.conditions.items() if is_met}
    return [f.slug for f in silent if found.cache.turboquant and f.only_with and met.issuperset(f.only_with)]
