"""`tqconf canary DIR`"""

from argparse import Namespace

from tqconf.canaries import CANARIES
from tqconf.canaries.files import GGUF, write_canary
from tqconf.canaries.vocabulary import canary_named_in
from tqconf.core.errors import BadInput


def main(options: Namespace) -> int:
    folder = options.folder
    tokenizer = folder / "tokenizer.json"
    ours = tokenizer.is_file() and canary_named_in(tokenizer.read_text(errors="replace"))
    files = ("config.json", "model.safetensors", tokenizer.name, GGUF)
    if not ours and any((folder / name).exists() for name in files):
        raise BadInput(f"{folder} holds another model, which the canary would overwrite")
    write_canary(CANARIES[options.kind], folder, gguf=options.kind == "dense")
    print(f"Wrote the {options.kind} canary. To serve it:")
    hybrid = " --language-model-only" if options.kind == "hybrid" else ""
    print(f"  vllm serve {folder} --kv-cache-dtype turboquant_4bit_nc --max-model-len 16384{hybrid}")
    if options.kind == "dense":
        print(f"  llama-server -m {folder / GGUF} -ctk q4_0 -ctv q4_0 -fa on -c 4096")
    return 0
