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
OWN_CASES_FILE = "tqconf.yaml"  # marks a folder that has a user's own cases


def own_folder_of(path: Path) -> Path | None:
    """Return the folder of own cases that a path is in, or that it is."""
    return next((folder for folder in (path, *path.parents) if os.path.isfile(folder / OWN_CASES_FILE)), None)
