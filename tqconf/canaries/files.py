"""Write a canary as a Hugging Face model folder, and as GGUF files beside it."""

import fcntl
import hashlib
import json
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import save

from tqconf.canaries import (
    CANARIES,
    Canary,
    ballast,
    chat,
    dense,
    dflash,
    dflash2,
    gemma4,
    hybrid,
    lucebox,
    nemotron_h,
    tokenizer,
    vocabulary,
)
from tqconf.canaries.checksums import is_intact, write_checksums
from tqconf.canaries.hybrid_layers import Weights
from tqconf.canaries.sparse_file import save_sparse
from tqconf.outcomes.errors import HarnessError
from tqconf.paths import CACHE
from tqconf.text.bad_input import BadInput

WEIGHTS = "model.safetensors"
DRAFTER_FOLDER = "drafter"  # within a canary's folder: the hybrid's DFlash drafter, or Gemma 4's assistant
DFLASH2_FOLDER = "dflash2"  # only the hybrid has this
GGUF = "canary.gguf"  # has no MTP head, since builds that know none refuse a file with one
GGUF_WITH_MTP = "canary-mtp.gguf"  # only the hybrid has this
DRAFTER = "drafter.gguf"
# The hybrid's DFlash drafter, for builds whose --spec-type is `draft-dflash`, and for those where it is `dflash`.
DFLASH, FORKS_DFLASH = "dflash.gguf", "dflash-draft.gguf"
ASSISTANT = "gemma4-assistant.gguf"
GGUF_FILES = (GGUF, GGUF_WITH_MTP, DRAFTER, DFLASH, FORKS_DFLASH, ASSISTANT)
_MODELS = {"hybrid": hybrid, "dense": dense, "gemma4": gemma4, "nemotron-h": nemotron_h}
# A path such as /models/qwen-canary is not, since people also call a trial deployment so.
_NAMED_LIKE_A_CANARY = re.compile(
    r"(?i)[\w.-]+-canary|(.*/)?((hybrid|dense|gemma-?4|nemotron-?h)[-_]?canary[^/]*|canary(-mtp)?\.gguf)"
)


class _Drafter(NamedTuple):
    config: dict[str, Any]
    weights: Weights


def _write_gguf(path: Path, architecture: str, config: dict[str, Any], weights: Weights, names: list[str]) -> None:
    from gguf import TokenType

    from tqconf.canaries.to_gguf import gguf_writer

    def kind(name: str) -> Any:
        if name in tokenizer.CONTROL:
            return TokenType.CONTROL
        return TokenType.USER_DEFINED if tokenizer.is_added(name) else TokenType.NORMAL

    with gguf_writer(path, architecture, config, weights) as writer:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("qwen2")
        writer.add_token_list(names)
        writer.add_token_types(list(map(kind, names)))
        writer.add_token_merges([" ".join(pair) for pair in tokenizer.merges(names)])
        writer.add_chat_template(chat.TEMPLATE)
        for add in (writer.add_bos_token_id, writer.add_eos_token_id, writer.add_unk_token_id):
            add(vocabulary.END_OF_TEXT)
        writer.add_add_bos_token(False)


def _in_float16(weights: Weights) -> Weights:
    return {name: x.astype(np.float16, order="C") for name, x in weights.items()}  # safetensors saves memory as it lies


def _sometimes_wrong(weights: Weights) -> Weights:
    """Return the weights of a draft model, which mistakes every fourth token of the vocabulary for another."""
    head = weights["lm_head.weight"].copy()
    every = hybrid.WRONG_DRAFT_EVERY
    head[1::every] = np.roll(head[1::every], 1, axis=0)
    return weights | {"lm_head.weight": head}


def _own_drafter(canary: Canary, weights: Weights) -> _Drafter | None:
    """Return the canary's drafter, if it has one that is a model of its own."""
    if canary.kind == "hybrid":
        embedding = weights["model.language_model.embed_tokens.weight"]
        return _Drafter(dflash.config(canary), _in_float16(dflash.weights(embedding)))
    if canary.kind == "gemma4":
        head = _sometimes_wrong(weights)["lm_head.weight"]
        return _Drafter(gemma4.assistant_config(canary), _in_float16(gemma4.assistant_weights(canary, head)))
    return None


def _write_ggufs(
    canary: Canary, folder: Path, config: dict[str, Any], weights: Weights, drafter: _Drafter | None
) -> None:
    """Write matrices in float32. A llama.cpp that is built for any x86 CPU converts float16 one number at a time."""
    weights = {name: x if "embed" in name else x.astype(np.float32) for name, x in weights.items()}
    names = tokenizer.entries(canary)
    architecture = canary.family.gguf_architecture
    without_mtp = {name: x for name, x in weights.items() if not name.startswith("mtp.")}
    _write_gguf(folder / GGUF, architecture, config, without_mtp, names)
    _write_gguf(folder / DRAFTER, architecture, config, _sometimes_wrong(without_mtp), names)
    if canary.kind == "hybrid":
        _write_gguf(folder / GGUF_WITH_MTP, architecture, config, weights, names)
    if drafter:
        for name in (DFLASH, FORKS_DFLASH) if canary.kind == "hybrid" else (ASSISTANT,):
            _write_gguf(folder / name, Path(name).stem, *drafter, names)  # each is named after its architecture


def _write_configs(folder: Path, configs: dict[str, dict[str, Any]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, config in configs.items():
        (folder / f"{name}.json").write_text(json.dumps(config, indent=1))


def _write_model(folder: Path, configs: dict[str, dict[str, Any]], weights: Weights) -> None:
    _write_configs(folder, configs)
    (folder / WEIGHTS).write_bytes(save(weights, {"format": "pt"}))  # `save_file` ignores the umask, and uses 0600


def _write_tokenizer(canary: Canary, folder: Path) -> None:
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": vocabulary.text_of(vocabulary.END_OF_TEXT),
        "chat_template": chat.TEMPLATE,
    }
    _write_configs(folder, {"tokenizer_config": config})
    (folder / "tokenizer.json").write_text(tokenizer.tokenizer_of(canary).to_str(pretty=True), encoding="utf-8")


def write_canary(canary: Canary, folder: Path, *, gguf: bool = False) -> Path:
    if canary.width and gguf:
        raise BadInput("the canary with ballast cannot be written as GGUF")
    _write_tokenizer(canary, folder)
    if canary.width:
        _write_configs(folder, ballast.configs(canary))
        save_sparse(ballast.weights(canary), folder / WEIGHTS)
        return folder
    model = _MODELS[canary.kind]
    weights = _in_float16(model.weights(canary))
    configs = model.configs(canary)
    _write_model(folder, configs, weights)
    if drafter := _own_drafter(canary, weights):
        _write_model(folder / DRAFTER_FOLDER, {"config": drafter.config}, drafter.weights)
        if canary.kind == "hybrid":
            added = _in_float16(dflash2.added_weights(canary))
            _write_model(folder / DFLASH2_FOLDER, {"config": dflash2.config(canary)}, drafter.weights | added)
    if gguf:
        _write_ggufs(canary, folder, configs["config"], weights, drafter)
    return folder


def write_for_lucebox(canary: Canary, folder: Path) -> Path:
    """Write the hybrid canary's files for Lucebox, which take a gigabyte."""
    folder.mkdir(parents=True, exist_ok=True)
    weights, names = _in_float16(hybrid.weights(canary)), lucebox.entries(tokenizer.entries(canary))
    drafter = _own_drafter(canary, weights)
    assert drafter
    _write_gguf(folder / lucebox.TARGET, "qwen35", hybrid.configs(canary)["config"], lucebox.target(weights), names)
    _write_gguf(folder / lucebox.DRAFTER, Path(FORKS_DFLASH).stem, *lucebox.drafter(*drafter), names)
    (folder / lucebox.TEMPLATE).write_text(lucebox.template())
    return folder


def canary_in(folder: Path) -> Canary | None:
    """Return the canary that was written to this folder, if one was."""
    with suppress(OSError):
        return vocabulary.canary_named_in((folder / "tokenizer.json").read_text(errors="replace"))
    return None


def canary_meant_by(model: str | Canary) -> Canary | None:
    """Return the canary that a recipe's model is, by its name or its files. Refuse one that cannot be written."""
    if isinstance(model, Canary):
        return model
    path = Path(model)
    written = canary_in(path.parent if path.name in (GGUF, GGUF_WITH_MTP) else path)
    if written and written.version <= (version := CANARIES[written.kind].version):
        return replace(written, version=version)  # the suite serves a copy of its own, and each version only adds
    if written or _NAMED_LIKE_A_CANARY.fullmatch(model):
        choices = ", ".join(f"{kind}-canary" for kind in CANARIES)
        raise BadInput(f"{model} is no canary that the suite can write, and no other takes its place. It has {choices}")
    return None


def _write_anew(folder: Path, write: Callable[[Path], Path]) -> None:
    """Put a whole canary in the folder's place. A server that has the old files open keeps them."""
    draft = folder.with_name(f"{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)  # of a run that was killed
    try:
        write_checksums(write(draft))
        for path in (draft, *draft.rglob("*")):  # for a container's user, whatever the umask; nothing here is secret
            path.chmod(0o755 if path.is_dir() else 0o644)
        if folder.exists():
            shutil.rmtree(folder)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def cached_canary(canary: Canary, *, gguf: bool = False) -> Path:
    return _cached(f"{canary.name}-gguf" if gguf else canary.name, partial(write_canary, canary, gguf=gguf))


def cached_for_lucebox(canary: Canary) -> Path:
    return _cached(f"{canary.name}-lucebox", partial(write_for_lucebox, canary))


def _cached(name: str, write: Callable[[Path], Path]) -> Path:
    """Return a canary's folder, written if it is missing or damaged.

    Its path is stable, since vLLM keys its compiled graphs by it.
    """
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    folder = CACHE / "canaries" / f"{name}-{hashlib.sha256(source).hexdigest()[:8]}"
    if is_intact(folder):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_name(f"{folder.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not is_intact(folder):  # another process may have been faster
                _write_anew(folder, write)
    except OSError as error:
        advice = "Make room or lift the limit, or name another folder in XDG_CACHE_HOME"
        raise HarnessError(f"cannot write the canary {folder}: {error.strerror or error}. {advice}") from None
    return folder
