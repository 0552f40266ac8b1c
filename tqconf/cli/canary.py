"""`tqconf canary DIR`"""

import json
import shlex
from argparse import Namespace

from tqconf.canaries import CANARIES
from tqconf.canaries.files import (
    ASSISTANT,
    DFLASH,
    DRAFTER_FOLDER,
    GGUF,
    GGUF_FILES,
    GGUF_WITH_MTP,
    canary_in,
    write_canary,
)
from tqconf.core.errors import BadInput


def main(options: Namespace) -> int:
    folder = options.folder
    canary = CANARIES[options.kind]
    files = ("config.json", "model.safetensors", "tokenizer.json", DRAFTER_FOLDER, *GGUF_FILES)
    if not canary_in(folder) and any((folder / name).exists() for name in files):
        raise BadInput(f"{folder} holds another model, which the canary would overwrite")
    for name in GGUF_FILES:  # a dense canary would leave an earlier hybrid's drafters beside it
        (folder / name).unlink(missing_ok=True)
    for name in ("config.json", "model.safetensors"):
        (folder / DRAFTER_FOLDER / name).unlink(missing_ok=True)
    write_canary(canary, folder, gguf=True)
    print(f"Wrote the {options.kind} canary. To serve it:")
    hybrid = " --language-model-only" if options.kind == "hybrid" else ""
    print(f"  vllm serve {folder} --kv-cache-dtype turboquant_4bit_nc --max-model-len 16384{hybrid}")
    if method := {"hybrid": "dflash", "gemma4": "mtp"}.get(canary.kind):
        drafter = {"method": method, "model": str(folder / DRAFTER_FOLDER), "num_speculative_tokens": 3}
        print(f"    and for its drafter: --speculative-config {shlex.quote(json.dumps(drafter))}")
    flags = "-ctk q4_0 -ctv q4_0 -fa on -c 4096"
    print(f"  llama-server -m {folder / GGUF} {flags}")
    mtp = "--spec-type draft-mtp --spec-draft-n-max 3"
    if canary.kind == "hybrid":
        print(f"  llama-server -m {folder / GGUF_WITH_MTP} {flags} {mtp}")
        print(f"  llama-server -m {folder / GGUF} {flags} --spec-type draft-dflash -md {folder / DFLASH}")
    if canary.kind == "gemma4":
        print(f"  llama-server -m {folder / GGUF} {flags} {mtp} -md {folder / ASSISTANT}")
    return 0
