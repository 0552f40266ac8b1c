"""YAML whose values know where they are written, and changes to it that keep the layout."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import yaml

from tqconf.recipes.launch_files.places import Escape, Excerpt, UserFile, Word, line_around, unchanged
from tqconf.text.bad_input import BadInput

Expand = Callable[[Excerpt], Excerpt]  # puts variables into a string, as its format does
_NULL = ("", "~", "null", "Null", "NULL")
_NOT_A_STRING = re.compile(  # to the YAML library of compose and of Kubernetes
    r"true|True|TRUE|false|False|FALSE|[-+]?(\d[\d_]*(\.[\d_]*)?|\.\d[\d_]*)([eE][-+]?\d+)?|[-+]?0[xXoObB][\da-fA-F_]+"
    r"|[-+]?\.(inf|Inf|INF|nan|NaN|NAN)|\d{4}-\d\d?-\d\d?([Tt ]\d.*)?"
)
_ESCAPES: dict[str | None, Escape] = {
    '"': lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    "'": lambda text: text.replace("'", "''"),
}


def yaml_string(text: str, quote: str | None = None) -> str:
    """Spell a string so that any reader of YAML takes it for one."""
    if not quote and re.fullmatch(r"-{0,2}[A-Za-z][\w./=-]*", text) and yaml.safe_load(text) == text:
        return text
    return "'" + text.replace("'", "''") + "'" if '"' in text or quote == "'" else json.dumps(text)


@dataclass(frozen=True)
class Entry:
    """A value of a YAML file, of any kind. Asking one for what it does not have gives nothing."""

    file: UserFile
    node: yaml.Node

    @property
    def where(self) -> str:
        return self.file.where(self.start)

    @property
    def start(self) -> int:
        return int(self.node.start_mark.index)

    @property
    def end(self) -> int:
        """Where its last value ends, before any comments and blank lines."""
        if isinstance(self.node, yaml.CollectionNode) and not self.node.flow_style:
            last = self.node.value[-1]
            return Entry(self.file, last[1] if isinstance(last, tuple) else last).end
        return self.start + len(self.file.text[self.start : self.node.end_mark.index].rstrip())

    @property
    def is_list(self) -> bool:
        return isinstance(self.node, yaml.SequenceNode)

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.node, yaml.MappingNode)

    @property
    def is_null(self) -> bool:
        return isinstance(self.node, yaml.ScalarNode) and not self.node.style and self.node.value in _NULL

    @property
    def is_string(self) -> bool:
        return bool(getattr(self.node, "style", None)) or not (self.is_null or _NOT_A_STRING.fullmatch(self.text))

    def check_is_string(self) -> None:
        if not self.is_string:
            raise BadInput(f"{self.where}: only a string is accepted here: put {self.text or 'null'} in quotes")

    def first_tagged(self) -> "Entry | None":
        """Return the first value in it that has a tag of some tool's own, such as !reset."""
        if self.node.tag.startswith("!"):
            return self
        return next(filter(None, (one.first_tagged() for one in [*self.items, *self.fields.values()])), None)

    @property
    def one_or_more(self) -> list["Entry"]:
        return self.items if self.is_list else [self]

    @cached_property
    def items(self) -> list["Entry"]:
        return [Entry(self.file, node) for node in self.node.value] if self.is_list else []

    @property
    def pairs(self) -> list[tuple["Entry", "Entry"]]:
        """The keys and values that are written in it."""
        return [(Entry(self.file, k), Entry(self.file, v)) for k, v in self.node.value] if self.is_mapping else []

    @cached_property
    def fields(self) -> dict[str, "Entry"]:
        """Its values by key, with those that `<<` merges in."""
        own = {key.text: value for key, value in self.pairs}
        merged: dict[str, Entry] = {}
        if others := own.pop("<<", None):
            for other in others.items or [others]:
                merged = other.fields | merged
        return merged | own

    def get(self, *keys: str) -> "Entry | None":
        value = self.fields.get(keys[0])
        if value is None or value.is_null:
            return None
        return value.get(*keys[1:]) if keys[1:] else value

    def list_at(self, *keys: str) -> list["Entry"]:
        return value.items if (value := self.get(*keys)) else []

    def text_at(self, *keys: str) -> str | None:
        return value.text if (value := self.get(*keys)) else None

    @property
    def text(self) -> str:
        if not isinstance(self.node, yaml.ScalarNode):
            raise BadInput(f"{self.where}: a string should stand here: put the value in quotes")
        return str(self.node.value)

    @property
    def excerpt(self) -> Excerpt:
        text, style = self.text, getattr(self.node, "style", None)
        start = self.start
        if style in ("|", ">"):
            start = line_around(self.file.text, start, start)[1]
        elif style:
            start = self.file.text.index(style, start) + 1
        return self.file.excerpt().quoted(text, start, self.node.end_mark.index, _ESCAPES.get(style, unchanged))

    def words(self, expand: Expand) -> list[Word]:
        """Return the strings of a list, each as one word."""
        words = []
        for item in self.items:
            item.check_is_string()
            place = InList(self, item, expand(item.excerpt))
            words.append(Word(place.expanded.text, item.where, place, place))
        return words

    def with_entry(self, text: str, spelling: str, after: "Entry | None" = None) -> str:
        """Return the file's text with one more item in this list, or `key: value` in this mapping."""
        is_flow = getattr(self.node, "flow_style", False)
        if is_flow and not self.node.value:
            return text[: self.end - 1] + spelling + text[self.end - 1 :]
        after = after or (self.items[-1] if self.is_list else self.pairs[-1][1])
        if is_flow:
            return f"{text[: after.end]}, {spelling}{text[after.end :]}"
        first = self.items[0] if self.is_list else self.pairs[0][0]
        lead = text[line_around(text, first.start, first.start)[0] : first.start]
        indent = " " * len(lead)
        lead = " " * lead.rfind("-") + lead[lead.rfind("-") :] if self.is_list else indent
        end = line_around(text, after.end, after.end)[1]
        return text[:end] + "\n" + lead + spelling.replace("\n", f"\n{indent}") + text[end:]

    def with_child(self, text: str, key: str, spelling: str, *, is_list: bool) -> str:
        """Return the file's text with one more entry under a key of this mapping, which is added if need be."""
        if child := self.get(key):
            return child.with_entry(text, spelling)
        if getattr(self.node, "flow_style", False):
            return self.with_entry(text, f"{key}: [{spelling}]" if is_list else f"{key}: {{{spelling}}}")
        return self.with_entry(text, f"{key}:\n  {'- ' if is_list else ''}{spelling}")


def without_entry(text: str, parent: Entry, start: int, end: int) -> str:
    """Return the file's text without the item, or the key and its value, between these offsets."""
    if not getattr(parent.node, "flow_style", False):
        first, last = line_around(text, start, end)
        return text[:first] + text[last + 1 :]
    before = text[:start].rstrip()
    return before[:-1] + text[end:] if before.endswith(",") else text[:start] + text[end:].lstrip(", ")


@dataclass(frozen=True)
class InList:
    """A word that is one item of a list."""

    parent: Entry
    item: Entry
    expanded: Excerpt

    @property
    def file(self) -> UserFile:
        return self.item.file

    def _spelling(self, word: str) -> str:
        style = getattr(self.item.node, "style", None)
        has_own_dollar = "$" in word and self.expanded.escape("$") != "$"
        word = word.replace("$", "$$") if has_own_dollar else word
        return yaml_string(word, style if style in ('"', "'") and self.item.text.startswith("-") else None)

    def without(self, text: str) -> str:
        return without_entry(text, self.parent, self.item.start, self.item.end)

    def replaced(self, text: str, word: str) -> str:
        return text[: self.item.start] + self._spelling(word) + text[self.item.end :]

    def followed_by(self, text: str, words: Sequence[str]) -> str:
        for word in reversed(words):
            text = self.parent.with_entry(text, self._spelling(word), after=self.item)
        return text

    def inside(self, value: str) -> Excerpt:
        return self.expanded


def documents(file: UserFile, text: str) -> list[Entry]:
    """Return the documents of a text that `parse_yaml_documents` has accepted."""
    return [Entry(file, node) for node in yaml.compose_all(text, yaml.BaseLoader)]
