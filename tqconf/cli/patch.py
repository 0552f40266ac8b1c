"""`tqconf patch [FAULT...]`: print a diff against the installed vLLM, and say on standard error what is in it."""

import difflib
import shlex
import sys
from argparse import Namespace

from tqconf.builds.installing import locate
from tqconf.builds.patching import fit
from tqconf.spec.catalog import faults
from tqconf.spec.patches import VllmPatch, patches
from tqconf.text.bad_input import BadInput


def _patch_of(name: str) -> VllmPatch:
    if (fault := faults().get(name.lower())) is None:
        close = difflib.get_close_matches(name.lower(), faults(), 1)
        listing = f". These have a patch: {', '.join(slug for patch in patches().values() for slug in patch.mends)}"
        raise BadInput(f"{name!r} is no fault's name" + (f"; did you mean {close[0]}?" if close else listing))
    if not fault.patch:
        instead = f"vLLM {fault.fixed_in} has the fix" if fault.fixed_in else f"its workaround is: {fault.workaround}"
        raise BadInput(f"{fault.slug} has no patch; {instead}")
    return patches()[fault.patch]


def main(options: Namespace) -> int:
    wanted = set(map(_patch_of, options.faults))
    package = locate(sys.executable, "vllm")
    fitting = fit(package, [patch for patch in patches().values() if patch in wanted or not wanted])

    # Past the filter for secrets: this is vLLM's source and ours, and a diff with one word hidden would be damaged.
    sys.stdout.buffer.write((fitting.message() + fitting.diff()).encode())
    sys.stdout.buffer.flush()

    lines = [f"in the diff:     {', '.join(patch.mends)}" for patch in fitting.needed]
    lines += [f"applied already: {', '.join(patch.mends)}" for patch in fitting.applied]
    lines += [f"DOES NOT FIT:    {', '.join(patch.mends)}: {reason}" for patch, reason in fitting.misfits.items()]
    if fitting.misfits:
        lines.append("A patch that does not fit is left out. To see if this build has its fault: tqconf repro FAULT")
    if fitting.needed:
        apply = f"patch -p1 -d {shlex.quote(str(package.parent))} < FILE"
        lines.append(f"Nothing was changed. Save the diff, and apply it with: {apply}")
    else:
        lines.append(f"The diff against {package} is empty.")
    print("\n".join(lines), file=sys.stderr)
    return 1 if fitting.misfits else 0
