"""vLLM's own description of its environment, which its bug template asks for."""

import os
import subprocess
import sys

from tqconf.text.output import redacted
from tqconf.text.redaction import redact_settings

MOST_SECONDS = 300
# With -m, a checkout of vLLM in the current folder would come before the build under test.
_PROGRAM = "import sys; del sys.path[0]; from vllm.collect_env import main; main()"


def collect_env() -> str:
    """Return what `vllm collect-env` prints, or why it failed.

    vLLM leaves out only the variables whose names look secret. Here a value stays only if it is known to be harmless.
    """
    try:
        done = subprocess.run([sys.executable, "-c", _PROGRAM], capture_output=True, timeout=MOST_SECONDS)
    except subprocess.TimeoutExpired:
        return f"vLLM's collect_env did not end within {MOST_SECONDS} s."
    if done.returncode:
        complaint = redacted(done.stderr.decode(errors="replace")).strip().rpartition("\n")[2]
        return f"vLLM's collect_env failed. It needs pip, or uv on PATH.\n{complaint}"
    output = done.stdout
    for name, shown in redact_settings(os.environ).items():  # by its whole value, which may have several lines
        output = output.replace(os.fsencode(f"\n{name}={os.environ[name]}"), os.fsencode(f"\n{name}={shown}"))
    return redacted(output.decode(errors="replace")).strip()
