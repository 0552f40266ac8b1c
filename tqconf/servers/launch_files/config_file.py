"""Read the YAML file of vLLM's `--config`, whose keys are flags."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from tqconf.core.errors import BadInput
from tqconf.core.user_files import parse_yaml
from tqconf.servers.engines.vllm_flags import switch_off
from tqconf.servers.launch_files.places import Excerpt, UserFile, Word
from tqconf.servers.launch_files.reading import FoundServer, Reading, known_part, refusal
from tqconf.servers.launch_files.yaml_tree import Entry, documents, without_entry, yaml_string

_COMMON_KEY = re.compile(
    r"kv-cache-.*|max-(model-len|num-.*)|.*-parallel-size|gpu-memory-utilization|(speculative|compilation)-config|spec-.*"
    r"|(no-)?(enforce-eager|async-scheduling|enable-.*)|dtype|quantization|served-model-name|trust-remote-code|host|port"
)
_TAKES_A_MAPPING = re.compile(r".*(config|kwargs|overrides|per-prompt|scaling|loras|pattern)")
_OF_OTHER_TOOLS = ("args", "extra-args", "command", "cmd", "env", "image", "container", "name", "engine", "backend")


def _spelling(value: str) -> str:
    return value if re.fullmatch(r"[1-9]\d*|0|\d+\.\d+|\{.*\}", value) else yaml_string(value)


def _key_and_value(words: Sequence[str]) -> str:
    name, *values = words
    value = f"[{', '.join(map(_spelling, values))}]" if values[1:] else _spelling(values[0]) if values else "true"
    return f"{name.lstrip('-')}: {value}"  # `no-x: true` works in every release, and `x: false` only in newer ones


@dataclass(frozen=True)
class InConfig:
    """A key of the file, which stands for a flag, or else its value."""

    root: Entry
    key: Entry
    value: Entry
    is_key: bool

    @property
    def file(self) -> UserFile:
        return self.root.file

    def without(self, text: str) -> str:
        return without_entry(text, self.root, self.key.start, self.value.end) if self.is_key else text

    def replaced(self, text: str, word: str) -> str:
        if self.value.is_mapping and not self.value.node.flow_style:  # type: ignore[attr-defined]
            indent = "\n" + " " * self.value.node.start_mark.column
            spelling = yaml.safe_dump(json.loads(word), sort_keys=False).strip().replace("\n", indent)
        else:
            is_quoted_json = word.startswith("{") and not self.value.is_mapping
            spelling = yaml_string(word) if is_quoted_json else _spelling(word)
        return text[: self.value.start] + spelling + text[self.value.end :]

    def followed_by(self, text: str, words: Sequence[str]) -> str:
        return self.root.with_entry(text, _key_and_value(words))

    def inside(self, value: str) -> Excerpt:
        return self.value.excerpt


def is_config(root: Entry) -> bool:
    return any(_COMMON_KEY.fullmatch(key.replace("_", "-")) for key in root.fields)


def _words(root: Entry, text: str, notes: list[str]) -> list[Word]:
    """Return the flags that vLLM makes of the file."""
    try:
        values: dict[Any, Any] = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError):
        raise refusal(f"{root.where}: vLLM cannot load this file", "give one document of plain YAML") from None
    written = {key.text: (key, value) for key, value in root.pairs}
    words = []
    for name, value in values.items():
        key, entry = written.get(name, (root, root))
        flag = f"--{name}"
        plain = flag[2:].replace("_", "-")
        is_nested = isinstance(value, dict) and not _TAKES_A_MAPPING.fullmatch(plain)
        if is_nested or plain in _OF_OTHER_TOOLS or not re.fullmatch(r"[a-z][\w.-]*", plain):
            reason = f"{key.where}: {name!r} is no flag of vLLM, so this is not a file for its --config"
            raise refusal(reason, "give the command that is made of it, or the server's log")
        arguments: list[str] = []
        if value is False:
            if not (opposite := switch_off(plain)):
                continue
            flag = opposite
            notes.append(f"{key.where}: older releases of vLLM ignore `{name}: false`; all of them take {flag}")
        elif isinstance(value, dict):
            arguments = [json.dumps(value, default=str)]
        elif isinstance(value, list):
            arguments = list(map(str, value))
        elif value is not True:
            arguments = [str(value)]
        if value != []:
            place = InConfig(root, key, entry, is_key=True) if name in written else None
            words.append(Word(flag, key.where, place))
            words += [Word(one, key.where, place and replace(place, is_key=False)) for one in arguments]
    return words


def read_config(root: Entry, text: str) -> FoundServer:
    """Read a file that was given by itself."""
    server = FoundServer([], [], root.where, notes=["read as the whole of the flags: those of the command would win"])
    server.arguments = _words(root, text, server.notes)
    server.add_flag = lambda whole, words: root.with_entry(whole, _key_and_value(words))
    if "model" not in root.fields:
        server.refusal = "it names no model: give the command that has --config, or add a key `model`"
    return server


def locate(file: Path, server: FoundServer, name: str) -> Path | str | None:
    """Return the path of the file that a server's command names, or its text if a manifest has that."""
    if not (container := server.container):
        folders = [server.folder, file.absolute().parent, Path.cwd()]
        return next((folder / name for folder in folders if folder and os.path.isfile(folder / name)), None)
    inside = PurePosixPath(container.workdir or "", name)
    for target in sorted(container.mounts, key=len, reverse=True):
        source = container.mounts[target]
        if inside.is_relative_to(target):
            if isinstance(source, str):
                return source
            path = source / inside.relative_to(target)
            return path if os.path.isfile(path) else None
    return None


def flags_of_config(reading: Reading, server: FoundServer, name: Word) -> list[Word]:
    """Return the flags of the file that a command's --config names."""
    if reason := reading.why_unknown(name.text):
        raise refusal(reason)
    short = PurePosixPath(name.text).name
    if any(PurePosixPath(known_part(word)).name == short for word in server.touched):
        raise refusal(f"{name.where}: an earlier command may write {short}")
    found = locate(reading.path, server, name.text)
    if found is None:
        reason = f"{name.where}: --config names {name.text}, which is not at hand"
        raise refusal(reason, "put it where this file says, or give the server's log, which prints its arguments")
    file = reading.file(found) if isinstance(found, Path) else UserFile(Path(short), found, is_main=False)
    if not isinstance(parse_yaml(file.text, file.path), dict):
        raise BadInput(f"{name.where}: {short} should hold flags as keys with values")
    words = _words(documents(file, file.text)[0], file.text, server.notes)
    return words if isinstance(found, Path) else [replace(word, place=None) for word in words]
