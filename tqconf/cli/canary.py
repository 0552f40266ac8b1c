"""`tqconf canary DIR`"""

import errno
import json
import shlex
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from tqconf.canaries import CANARIES
from tqconf.canaries.files import (
    ASSISTANT,
    DFLASH,
    DFLASH2_FOLDER,
    DRAFTER_FOLDER,
    GGUF,
    GGUF_FILES,
    GGUF_WITH_MTP,
    WEIGHTS,
    canary_in,
    write_canary,
)
from tqconf.outcomes.errors import HarnessError
from tqconf.text.bad_input import BadInput

_WRONG_PATH = (errno.ENOTDIR, errno.EEXIST, errno.ENOENT, errno.ENAMETOOLONG, errno.EACCES)
_DRAFTERS = (DRAFTER_FOLDER, DFLASH2_FOLDER)


def _remove_weights(folder: Path) -> None:
    of_drafters = [f"{drafter}/{name}" for drafter in _DRAFTERS for name in (WEIGHTS, "config.json")]
    for name in (WEIGHTS, *GGUF_FILES, *of_drafters):
        (folder / name).unlink(missing_ok=True)


def main(options: Namespace) -> int:
    folder = options.folder
    canary = CANARIES[options.kind]
    files = ("config.json", WEIGHTS, "tokenizer.json", *_DRAFTERS, *GGUF_FILES)
    if not canary_in(folder) and any((folder / name).exists() for name in files):
        raise BadInput(f"{folder} holds another model, which the canary would overwrite")
    try:
        _remove_weights(folder)  # a dense canary would leave an earlier hybrid's drafters beside it
        write_canary(canary, folder, gguf=True)
    except OSError as error:
        with suppress(OSError):  # so that no half of a canary gets served, or is taken for another model
            _remove_weights(folder)
            for name in ("config.json", "tokenizer.json"):
                (folder / name).unlink(missing_ok=True)
            for name in _DRAFTERS:
                (folder / name).rmdir()
        kind = BadInput if error.errno in _WRONG_PATH else HarnessError
        raise kind(f"cannot write the canary to {folder}: {error.strerror or error}") from None
    print(f"Wrote the {options.kind} canary. To serve it:")
    hybrid = " --language-model-only" if options.kind == "hybrid" else ""
    print(f"  vllm serve {folder} --kv-cache-dtype turboquant_4bit_nc --max-model-len 16384{hybrid}")
    if method := {"hybrid": "dflash", "gemma4": "mtp"}.get(canary.kind):
        drafter = {"method": method, "model": str(folder / DRAFTER_FOLDER), "num_speculative_tokens": 3}
        print(f"    and for its drafter: --speculative-config {shlex.quote(json.dumps(drafter))}")
    if canary.kind == "hybrid":
        print(f"    or, for DFlash2, the same with {folder / DFLASH2_FOLDER} as the model and 7 tokens")
    flags = "-ctk q4_0 -ctv q4_0 -fa on -c 4096"
    print(f"  llama-server -m {folder / GGUF} {flags}")
    mtp = "--spec-type draft-mtp --spec-draft-n-max 3"
    if canary.kind == "hybrid":
        print(f"  llama-server -m {folder / GGUF_WITH_MTP} {flags} {mtp}")
        print(f"  llama-server -m {folder / GGUF} {flags} --spec-type draft-dflash -md {folder / DFLASH}")
    if canary.kind == "gemma4":
        print(f"  llama-server -m {folder / GGUF} {flags} {mtp} -md {folder / ASSISTANT}")
    return 0
