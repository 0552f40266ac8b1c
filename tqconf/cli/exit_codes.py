"""Turn whatever stops a command into one line and an exit code."""

import signal
import sys
from collections.abc import Callable

from tqconf.outcomes.errors import HarnessError
from tqconf.report.model import BAD_USAGE, EXIT_CODES
from tqconf.text.bad_input import BadInput


def exit_code_of(command: Callable[[], int]) -> int:
    """Run a command, and return its exit code. Trouble gets one line, and the exit code that it has in a run."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return command()
    except BrokenPipeError:  # as under `| head`
        sys.stdout = None
        return 128 + signal.SIGPIPE
    except (BadInput, HarnessError, KeyboardInterrupt, OSError) as error:
        print(f"ERROR: {str(error) or 'interrupted'}", file=sys.stderr)
        return EXIT_CODES["incomplete"] if isinstance(error, (HarnessError, KeyboardInterrupt)) else BAD_USAGE
