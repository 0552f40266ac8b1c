"""Tell from an error's words that the machine is at fault, and say what to do about it."""

import re

from tqconf.diagnosis import Diagnosis
from tqconf.spec.catalog import Fault, faults


def _explained(fault: Fault, evidence: str) -> str:
    advice = f"To fix it: {fault.workaround}."
    return f"{fault.summary} {advice} That is {fault.slug}, and no fault of the build. It was seen as: {evidence}"


def machine_fault_in_log(found: Diagnosis) -> str | None:
    """Explain the cause of a log's failure, if that is the machine's. A warning of one is no cause."""
    first = next((finding for finding in found.of_kind("fault") if finding.level != "WARNING"), None)
    return _explained(first.fault, first.text) if first and first.fault.of_the_machine else None


def machine_fault_in_message(message: str) -> str | None:
    """Explain an exception's message, if it is that of a fault of the machine."""
    for fault in faults().values():
        if fault.of_the_machine and (
            (fault.first_error and re.search(fault.first_error, message))
            or any(all(phrase in message for phrase in phrases) for phrases in fault.log)
        ):
            return _explained(fault, message)
    return None
