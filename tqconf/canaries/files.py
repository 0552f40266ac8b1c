"""Write a canary as a Hugging Face model folder, with a GGUF beside it if it is dense."""

import hashlib
import json
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from tqconf.canaries import Canary, dense, hybrid, vocabulary
from tqconf.core.paths import CACHE

GGUF, DRAFTER = "canary.gguf", "drafter.gguf"


def _write_gguf(path: Path, config: dict[str, Any], weights: dict[str, np.ndarray], names: list[str]) -> None:
    """Write a GGUF. Its vocabulary only decodes, so prompts have to go as token ids."""
    from gguf import TokenType

    from tqconf.canaries.llama_gguf import llama_gguf

    with llama_gguf(path, config, weights) as writer:
        writer.add_tokenizer_model("llama")
        writer.add_token_list([f"\N{LOWER ONE EIGHTH BLOCK}{name}" for name in names])
        writer.add_token_types([TokenType.CONTROL] + [TokenType.NORMAL] * (len(names) - 1))
        for add in (writer.add_bos_token_id, writer.add_eos_token_id, writer.add_unk_token_id):
            add(0)
        writer.add_add_bos_token(False)


def _sometimes_wrong(weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the weights of a draft model, which mistakes every fourth token of the vocabulary for another."""
    head = weights["lm_head.weight"].copy()
    every = hybrid.WRONG_DRAFT_EVERY
    head[1::every] = np.roll(head[1::every], 1, axis=0)
    return weights | {"lm_head.weight": head}


def write_canary(canary: Canary, folder: Path, *, gguf: bool = False) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    model = hybrid if canary.kind == "hybrid" else dense
    names = vocabulary.names(canary)
    weights = {name: x.astype(np.float16) for name, x in model.weights(canary).items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})

    tokenizer = Tokenizer(models.WordLevel({name: token for token, name in enumerate(names)}, names[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    configs = model.configs(canary)
    configs["tokenizer_config"] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": names[0],
        "chat_template": "{% for message in messages %}{{ message.content }} {% endfor %}",
    }
    for name, config in configs.items():
        (folder / f"{name}.json").write_text(json.dumps(config, indent=1))
    if gguf:
        _write_gguf(folder / GGUF, configs["config"], weights, names)
        _write_gguf(folder / DRAFTER, configs["config"], _sometimes_wrong(weights), names)
    return folder


def cached_canary(canary: Canary, *, gguf: bool = False) -> Path:
    """Return the canary's folder, written if needed. It is stable, since vLLM keys its compiled graphs by it."""
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    name = f"{canary.name}-gguf" if gguf else canary.name
    folder = CACHE / "canaries" / f"{name}-{hashlib.sha256(source).hexdigest()[:8]}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = write_canary(canary, Path(scratch, "canary"), gguf=gguf)
            with suppress(OSError):  # another run was faster
                draft.rename(folder)
    return folder
