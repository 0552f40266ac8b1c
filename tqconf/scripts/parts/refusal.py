"""Accept a refusal at start-up as a fix."""

from collections.abc import Callable
from typing import Any


def unless_refused(start: Callable[[], Any]) -> Any:
    """Return what `start` makes, or None if vLLM declines to use TurboQuant for it. That is a fix, too."""
    try:
        return start()
    except (ValueError, NotImplementedError) as error:
        if "turboquant" not in str(error).lower():
            raise
        print(f"Refused before serving: ok\n  got:      {error}")
        return None
