"""Turn a fault's name, a case's id or a saved failure of traffic into the arguments of `tqconf run`."""

import difflib
import os
from pathlib import Path

from tqconf.machine.gpus import visible_gpus
from tqconf.paths import own_folder_of
from tqconf.spec.catalog import faults
from tqconf.text.bad_input import BadInput
from tqconf.traffic.schedule import SavedFailure


def case_arguments(what: str, given: list[str]) -> list[str]:
    """Return the arguments that run a case, or a fault's case on vLLM. A GPU that is absent is emulated."""
    if what.lower().endswith(".json") or os.path.isfile(what):
        return [SavedFailure.read(Path(what)).case, f"--tq-replay={Path(what).resolve()}", *given]
    if "::" in what:
        is_whole = what.startswith("suites/") or own_folder_of(Path(what.partition("::")[0]).resolve())
        return [what if is_whole else f"suites/{what}", *given]
    if (fault := faults().get(what.lower())) is None:
        close = difflib.get_close_matches(what.lower(), faults(), 1)
        raise BadInput(f"{what!r} is no fault's name and no case id" + (f"; did you mean {close[0]}?" if close else ""))
    if fault.case is None:
        raise BadInput(f"no case reproduces {fault.slug}: only a log shows it")
    defaults = ["--tq-subject=vllm"]
    if fault.target:
        has_gpu = any(f"sm{gpu.arch}" == fault.target for gpu in visible_gpus())
        defaults += ["-m", fault.target, *([] if has_gpu else ["--tq-device=cpu"])]
    return [f"suites/{fault.case}", *defaults, *given]
