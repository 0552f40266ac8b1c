"""A real llama-server behind a faulty proxy, as one program that the suite can start."""

import sys
import tempfile
import threading
from pathlib import Path

from tests import llama
from tests.faulty_proxy import proxy, replacing, wrong_beside_another

if "--help" not in sys.argv:
    model, port = (sys.argv[sys.argv.index(flag) + 1] for flag in ("--model", "--port"))
    fault = wrong_beside_another() if "--in-a-batch" in sys.argv else replacing(bool, " t2000")
    with (
        tempfile.TemporaryDirectory() as folder,
        llama.running(model, "-c 200", Path(folder)) as url,
        proxy(url, fault, port=int(port)),
    ):
        threading.Event().wait()
