"""Where the cases and their data are: inside the package when installed, beside it in a checkout."""

import os
import tempfile
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
ROOT = PACKAGE if (PACKAGE / "suites").is_dir() else PACKAGE.parent
SUITES = ROOT / "suites"
FIXTURES = ROOT / "fixtures"


def _cache() -> Path:
    """Return the user's cache folder, or a temporary one: a container's user may have no home to write to."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute()
    writable = os.access(next(path for path in (root, *root.parents) if os.path.exists(path)), os.W_OK)
    return root / "tqconf" if writable else Path(tempfile.gettempdir(), f"tqconf-{os.getuid()}")


CACHE = _cache()
