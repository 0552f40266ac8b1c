"""What a run would hold for each kind of subject, found without running a case."""

import os
import sys

from tests import scripted_gpus
from tests.support import Ran

OWN_LAYOUT = "class Kernels:\n    presets = ('one', 'two')\n"
SPECULATING = "--cache-reuse 32 --context-shift --spec-type ngram-simple"
RECIPES = {
    "llama.sh": f"llama-server -m dense-canary -c 4096 -ctk q4_0 -ctv q4_0 {SPECULATING}",
    "wrapped.sh": "nice llama-server -m model.gguf -c 512",
    "lucebox.sh": "dflash_server model.gguf --max-ctx 32768",
}
SUBJECTS = {
    "reference": ["--tq-subject=reference", "--tq-device=cpu"],
    "vllm-on-a-gpu": ["--tq-subject=vllm"],
    "own-layout": ["--tq-subject=own_layout:Kernels", "--tq-device=cpu"],
    "llama-canary": ["--tq-recipe=llama.sh", "--tq-device=cpu", "suites/e2e"],
    "llama-real-model": ["--tq-recipe=wrapped.sh", "--tq-device=cpu", "suites/e2e"],
    "lucebox": ["--tq-recipe=lucebox.sh", "--tq-device=cpu", "suites/e2e"],
}


def planned_report(
    folder, subject, *arguments, gpu=scripted_gpus.RTX_5090, command=(sys.executable, "-m", "tqconf", "run")
):
    """Return the report of a run that sets up no fixture, so an empty vLLM and a listed GPU are enough."""
    files = {"own_layout.py": OWN_LAYOUT, "vllm.py": "", **RECIPES}
    for name, text in files.items():
        (folder / name).write_text(text)
    search_path = f"{folder}:{os.environ.get('PYTHONPATH', '')}"
    variables = scripted_gpus.variables([gpu]) | {"PYTHONPATH": search_path, "CUDA_VISIBLE_DEVICES": "0"}
    return Ran(folder, "--setup-plan", *SUBJECTS[subject], *arguments, command=command, **variables).report
