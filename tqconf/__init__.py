"""The harness of the TurboQuant conformance suite. docs/interface.md says which names are public."""

import os
import resource
import sys

__version__ = "0.1.0"

# Under `ulimit -f`, Python keeps bytecode that the limit has cut short, and every later import of it fails.
if resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY:
    sys.dont_write_bytecode = True
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
