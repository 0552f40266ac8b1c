"""Read the YAML file of vLLM's `--config`, whose keys are flags."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from tqconf.recipes.launch_files.context import FoundServer, LaunchFileContext, refusal
from tqconf.recipes.launch_files.places import Excerpt, UserFile, Word
from tqconf.recipes.launch_files.yaml_tree import Entry, documents, without_entry, yaml_string
from tqconf.report.model import OpenQuestion
from tqconf.servers.engines.vllm_flags import switch_off
from tqconf.text.bad_input import BadInput
from tqconf.text.user_files import parse_yaml

_COMMON_KEY = re.compile(
    r"kv-cache-.*|max-(model-len|num-.*)|.*-parallel-size|gpu-memory-utilization|(speculative|compilation)-config|spec-.*"
    r"|(no-)?(enforce-eager|async-scheduling|enable-.*)|dtype|quantization|served-model-name|trust-remote-code|host|port"
)
_TAKES_A_MAPPING = re.compile(r".*(config|kwargs|overrides|per-prompt|scaling|loras|pattern)")
_OFF_BY_DEFAULT = re.compile(
    r"enforce-eager|trust-remote-code|language-model-only|disable-.*"
    r"|enable-(auto-tool-choice|expert-parallel|log-.*|lora|sleep-mode)"
)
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


def _words(root: Entry, text: str, questions: list[OpenQuestion]) -> list[Word]:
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
            if not _OFF_BY_DEFAULT.fullmatch(plain):
                found = f"{key.where}: `{name}: false` was read as {flag}, but older releases of vLLM ignore it."
                questions.append(OpenQuestion(found, f"write `{flag[2:]}: true`, which every release takes"))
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
    found = "This is a --config file. The command that names it may add flags and variables, and its flags win."
    server = FoundServer([], [], root.where, questions=[OpenQuestion(found, "give the file that has that command")])
    server.arguments = _words(root, text, server.questions)
    server.add_flag = lambda whole, words: root.with_entry(whole, _key_and_value(words))
    if "model" not in root.fields:
        server.refusal = "it names no model: give the command that has --config, or add a key `model`"
    return server


def start_folders(file: Path, server: FoundServer) -> list[Path]:
    """Return the folders that a relative path of a server on the host may start at, with the likelier one first."""
    if server.has_moved:
        return [server.folder] if server.folder else []
    return [file.absolute().parent, Path.cwd()]


def locate(file: Path, server: FoundServer, name: str) -> Path | str | None:
    """Return the path of the file that a server's command names, or its text if a manifest has that."""
    if not (container := server.container):
        folders = [Path("/")] if os.path.isabs(name) else start_folders(file, server)
        return next((folder / name for folder in folders if os.path.isfile(folder / name)), None)
    folder = server.folder if server.has_moved else container.workdir
    return container.file_at(PurePosixPath(folder or "", name))


def flags_of_config(file_context: LaunchFileContext, server: FoundServer, name: Word) -> list[Word]:
    """Return the flags of the file that a command's --config names."""
    if reason := file_context.why_unknown(name.text):
        raise refusal(reason)
    short = PurePosixPath(name.text).name
    if not short.endswith((".yaml", ".yml")):
        raise refusal(f"{name.where}: vLLM takes --config only from a .yaml or .yml file", f"rename {short}")
    file_context.check_not_written(short, name.where, server.written_before)
    found = locate(file_context.path, server, name.text)
    if found is None:
        reason = f"{name.where}: --config names {name.text}, which is not at hand"
        raise refusal(reason, "put it where this file says, or give the server's log, which prints its arguments")
    file = file_context.file(found) if isinstance(found, Path) else UserFile(Path(short), found, is_main=False)
    if not isinstance(parse_yaml(file.text, file.path), dict):
        raise BadInput(f"{name.where}: {short} should hold flags as keys with values")
    words = _words(documents(file, file.text)[0], file.text, server.questions)
    return words if isinstance(found, Path) else [replace(word, place=None) for word in words]
