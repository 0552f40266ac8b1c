"""Expand the words of a shell script as bash does, as far as that needs no other program."""

import codecs
import operator
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from tqconf.recipes.launch_files.context import is_unknown
from tqconf.recipes.launch_files.environment import FINDS_CODE
from tqconf.recipes.launch_files.places import Excerpt, InCommand, Place, Word
from tqconf.recipes.launch_files.shell_state import Fragment, Shell, Value
from tqconf.recipes.launch_files.shell_syntax import Syntax, spelling
from tqconf.recipes.launch_files.supplied import Wanted, is_name
from tqconf.text.user_files import check_command_length, check_entries

_ARITHMETIC: dict[str, Callable[[int, int], int]] = {"+": operator.add, "-": operator.sub, "*": operator.mul}
NUMBER = re.compile(r"0|-?[1-9]\d{0,17}")
_FILE_PATTERN = re.compile(r"[^=*?]*[*?][^=]*")
_ANY_FILES = "a pattern stands for whichever files there are"
_NEEDS_A_COMMAND = "it needs the output of a command, and the suite cannot run other commands"
_OTHER_TILDE = "the suite works out a ~ only as the first folder of a word: write $HOME"


class Expander:
    def __init__(
        self,
        shell: Shell,
        excerpt: Excerpt,
        output_of: Callable[[list[Syntax]], str | None],
        prefix: Mapping[str, Value],
    ) -> None:
        """`prefix` has the variables that are set in front of the command."""
        self.shell = shell
        self._excerpt = excerpt
        self._output_of = output_of
        self._prefix = prefix
        self._characters = 0

    def where(self, node: Syntax) -> str:
        return self._excerpt.where(node["Pos"])

    def words(self, nodes: list[Syntax]) -> list[Word]:
        """Return the words of a command."""
        words = [word for node in nodes for word in self._fields(node)]
        check_entries(len(words), "the command", "words")
        return words

    def value(self, node: Syntax | None) -> Fragment:
        """Return the right side of an assignment, which is not split."""
        if not node:
            return Fragment("")
        pieces = list(self._pieces(node["Parts"], quoted=False))
        if any(part["Type"] == "Lit" and ":~" in part["Value"] for part in node["Parts"]):
            pieces.append(self._unknown(node, _OTHER_TILDE))
        written = dict.fromkeys([*(place for piece in pieces if piece for place in piece.written), self._place(node)])
        return Fragment("".join(piece.text if piece else " " for piece in pieces), written=tuple(written)[-50:])

    def pass_over(self, node: Any) -> None:
        """Follow the side effects of a part of the tree whose value is not worked out: commands, and assignments."""
        if isinstance(node, dict) and node.get("Type") in ("CmdSubst", "ProcSubst"):
            with self.shell.perhaps(self.shell.undecidable(f"the expansion at {self.where(node)}")):
                self._output_of(node.get("Stmts", []))
        elif isinstance(node, dict) and node.get("Type") == "ArithmExp":
            self.number(node.get("X", {}))
        elif isinstance(node, (dict, list)):
            if isinstance(node, dict) and node.get("Exp", {}).get("Op") in ("=", ":=") and "Param" in node:
                name = node["Param"]["Value"]
                self.shell.assign(name, (self._unknown(node, f"${name} may get a default here"),))
            for child in node.values() if isinstance(node, dict) else node:
                self.pass_over(child)

    def _place(self, node: Syntax) -> InCommand:
        return InCommand(self._excerpt, node["Pos"], node["End"])

    def _unknown(self, node: Syntax, what: str) -> Fragment:
        return Fragment(self.shell.file_context.unknown(f"{self.where(node)}: {what}"))

    def _not_worked_out(self, part: Syntax, what: str, quoted: bool) -> Fragment:
        """Return the user's value of an expansion, or an unknown one that can be supplied under its spelling."""
        context, reason = self.shell.file_context, f"{self.where(part)}: {what}"
        name = " ".join(spelling(self._excerpt, part).replace("\\\n", " ").split())
        if name in context.supplied:
            return Fragment(context.supplied.take(name, reason), splits=not quoted)
        return Fragment(context.unknown(Wanted(name, reason, is_variable=False) if is_name(name) else reason))

    def doubt_about_braces(self, node: Syntax | None) -> str:
        """Return an unknown value if a shell would make several words of this one, and otherwise nothing."""
        inside = _unquoted_text(node).partition("{")[2].rpartition("}")[0] if node else ""
        if node and ("," in inside or ".." in inside):
            return self._unknown(node, "a shell splits a word at the commas in its braces, unless it is quoted").text
        return ""

    def _fields(self, node: Syntax) -> list[Word]:
        fields: list[list[Fragment]] = [[]]
        for piece in self._pieces(node["Parts"], quoted=False):
            for part in self._split(node, piece) if piece and piece.splits else [piece]:
                if part is None:
                    fields.append([])
                else:
                    fields[-1].append(part)
        fields = [pieces for pieces in fields if pieces]
        bare = _unquoted_text(node)
        unknown_cause = self.doubt_about_braces(node)
        if _FILE_PATTERN.fullmatch(bare):
            unknown_cause = self._unknown(node, _ANY_FILES).text
        elif re.match(r"\w+=(.*:)?~", bare):
            unknown_cause = self._unknown(node, _OTHER_TILDE).text
        here = self._place(node)
        words = []
        for pieces in fields:
            written = [place for piece in pieces for place in piece.written]
            place: Place | None = written[0] if len(written) == 1 else None
            if len(fields) == 1:
                place = here
            elif len(pieces) == 1:
                place = pieces[0].whole or place
            text = "".join(piece.text for piece in pieces) + unknown_cause
            words.append(Word(text, self.where(node), place, here))
        return words

    def _split(self, node: Syntax, piece: Fragment) -> Iterator[Fragment | None]:
        """Split an unquoted value, with None between its words, and find where each of them is written."""
        setting = self.shell.variable("IFS").value if "IFS" in self.shell.scope.variables else None
        separators = setting[0].text if setting else " \t\n"
        if separators.strip(" \t\n") or not separators:
            yield Fragment(self._unknown(node, "IFS changes how this is split").text + piece.text)
            return
        sources = list(piece.written)
        for number, text in enumerate(re.split(f"[{separators}]+", piece.text)):
            if number:
                yield None
            if _FILE_PATTERN.fullmatch(text) and not re.search(r'["{]', text):
                yield Fragment(text + self._unknown(node, _ANY_FILES).text)
            elif text:
                self.shell.file_context.count_work(1)
                yield Fragment(text, written=_take_spelling(text, sources))

    def _pieces(self, parts: list[Syntax], *, quoted: bool, splits: bool = False) -> Iterator[Fragment | None]:
        """Yield the pieces of a word, with None between the items of an array."""
        is_home = parts and re.match("~/" if parts[1:] else "~(/|$)", parts[0].get("Value", ""))
        for number, part in enumerate(parts):
            if part["Type"] == "Lit" and not quoted and number == 0 and is_home:
                yield Fragment((self.shell.lookup("HOME") or [Fragment(os.path.expanduser("~"))])[0].text)
                part = part | {"Value": part["Value"][1:]}
            elif part["Type"] == "Lit" and not quoted and number == 0 and part["Value"].startswith("~"):
                yield self._unknown(part, _OTHER_TILDE)
            if part["Type"] == "DblQuoted":  # whose own pieces are counted
                yield from self._part(part, quoted, splits)
                continue
            for piece in self._part(part, quoted, splits):
                self._characters += len(piece.text) if piece else 1
                check_command_length(self._characters)
                self.shell.file_context.count_work(1)
                yield piece

    def _part(self, part: Syntax, quoted: bool, splits: bool) -> Iterator[Fragment | None]:
        kind, text = part["Type"], part.get("Value", "")
        if kind == "Lit" and quoted:
            yield Fragment(re.sub(r'\\([$`"\\])', r"\1", text))
        elif kind == "Lit":
            for number, run in enumerate(re.split(r"\\(.)", text, flags=re.DOTALL)):  # every second one was escaped
                yield Fragment(run, splits and number % 2 == 0, (self._place(part),))
        elif kind == "SglQuoted" and quoted:  # as in "${A:-'x'}", where these quotes are only characters
            yield self._unknown(part, "quotes are nested") if re.search(r'[$`"\\]', text) else Fragment(f"'{text}'")
        elif kind == "SglQuoted" and not part.get("Dollar"):
            yield Fragment(text)
        elif kind == "SglQuoted" and text.isascii() and not re.search(r"\\[^nt'\"\\]", text):
            yield Fragment(codecs.decode(text, "unicode_escape"))
        elif kind == "DblQuoted":
            inner = part.get("Parts", [])
            if not any(map(_is_whole_array, inner)):  # "" is a word, but an empty "$@" is none
                yield Fragment("")
            yield from self._pieces(inner, quoted=True)
        elif kind == "ParamExp":
            yield from self._parameter(part, quoted)
        elif kind == "CmdSubst" and (output := self._output_of(part.get("Stmts", []))) is not None:
            yield Fragment(output, splits=not quoted)
        elif kind in ("CmdSubst", "ProcSubst"):
            self.pass_over(part if kind == "ProcSubst" else None)
            yield self._not_worked_out(part, _NEEDS_A_COMMAND, quoted)
        elif kind == "ArithmExp" and (result := self.number(part.get("X", {}))) is not None:
            yield Fragment(str(result))
        elif kind == "ArithmExp" and (inputs := self._unknown_numbers(part)):
            yield self._unknown(part, f"this arithmetic needs a value that is not known{inputs}")
        else:
            yield self._not_worked_out(part, "the suite does not work out this kind of expansion", quoted)

    def _unknown_numbers(self, part: Syntax) -> str:
        """Return the unknown variables of an arithmetic expansion, if it needs nothing else to be worked out."""
        text = spelling(self._excerpt, part)[1:]
        if re.search(r"[^\w\s$(){}+*/-]|\$\(|\*\*|\+\+|--", text):
            return ""
        return self.shell.unknowns_in(re.sub(r"\b(?<![${])(?=[A-Za-z_])", "$", text))

    def number(self, node: Syntax) -> int | None:
        """Return the value of an arithmetic expression, or None if it is not known."""
        if node.get("Type") == "ParenArithm":
            return self.number(node["X"])
        if node.get("Type") == "Word":
            text = self.value(node).text
            text = named[0].text if text.isidentifier() and (named := self.shell.lookup(text)) else text
            return int(text) if NUMBER.fullmatch(text) else None
        if node.get("Type") == "BinaryArithm" and node["Op"] in (*_ARITHMETIC, "/"):
            left, right = self.number(node["X"]), self.number(node["Y"])
            if left is None or right is None or (node["Op"] == "/" and (left < 0 or right <= 0)):
                return None
            result = _ARITHMETIC.get(node["Op"], operator.floordiv)(left, right)
            return result if abs(result) < 2**63 else None
        if node:  # it may assign, as `i++` does
            unknown = self._unknown(node, "the suite does not work out this arithmetic")
            text = spelling(self._excerpt, node)
            self.pass_over(node)
            for name in re.findall(r"[A-Za-z_]\w*", text) if re.search(r"=|\+\+|--", text) else []:
                self.shell.assign(name, (unknown,))
        return None

    @property
    def _may_be_empty(self) -> bool:
        """Whether a search path that is not set is known to be empty. An image may set it."""
        return self.shell.sees_files and "u" not in self.shell.scope.options

    def _parameter(self, part: Syntax, quoted: bool) -> Iterator[Fragment | None]:
        name = part.get("Param", {}).get("Value", "")
        operation = part.get("Exp", {}).get("Op", "")
        index = spelling(self._excerpt, part["Index"]) if "Index" in part else name if name in ("@", "*") else "0"
        is_plain = not any(part.get(kind) for kind in ("Excl", "Length", "Width", "Slice", "Repl", "Names"))
        if not (is_plain and re.fullmatch(r"\w+|[@*]", name) and re.fullmatch(r"(:?[-=+?])?", operation)):
            self.pass_over(part)
            yield self._not_worked_out(part, f"the suite does not work out this use of ${name}", quoted)
            return
        value = self.shell.lookup("@" if name == "*" else name, as_array=index != "0", must_be_set=not operation)
        if operation in ("-", "=", "+") and value == (Fragment(""),) and name in self.shell.file_context.supplied:
            value = (self._not_worked_out(part, f"it matters here whether ${name} is empty or not set", quoted),)
            operation = ""
        if value is None and not operation and name in self._prefix:
            value = (self._unknown(part, f"a shell expands ${name} before it sets it, unless that is on a line above"),)
        elif value is None and not operation and FINDS_CODE.fullmatch(name) and self._may_be_empty:
            value = (Fragment(""),)  # as in PYTHONPATH=/mine:$PYTHONPATH
        if index == "0" and value is not None:
            value = value[:1] or None
        elif index not in ("0", "@", "*"):
            value = (self._not_worked_out(part, f"the suite does not work out this item of ${name}", quoted),)
        whole = " ".join(item.text for item in value or ())
        is_set = bool(whole if operation.startswith(":") else value)
        other = part.get("Exp", {}).get("Word", {}).get("Parts", [])
        if operation and is_unknown(whole):
            self.pass_over(other)
            inputs = self.shell.unknowns_in(spelling(self._excerpt, part["Exp"]["Word"])) if other else ""
            if operation.endswith("=") and (inputs or self.shell.unknown_cause) and name.isidentifier():
                self.shell.add_doubt(name, whole + inputs)
            yield Fragment(inputs)
        if operation.endswith("+") and is_unknown(whole):
            yield Fragment(whole)
        elif operation.endswith("+"):
            yield from self._pieces(other if is_set else [], quoted=quoted, splits=not quoted)
        elif operation.endswith("-") and not is_set:
            yield from self._pieces(other, quoted=quoted, splits=not quoted)
        elif operation.endswith("=") and not is_set:
            default = Fragment("".join(piece.text if piece else " " for piece in self._pieces(other, quoted=quoted)))
            self.shell.assign(name, (default,))
            yield replace(default, splits=not quoted)
        elif (operation.endswith("?") and not is_set) or (value is None and name not in ("@", "*")):
            if not self.shell.unknown_cause and (operation or "u" in self.shell.scope.options):
                self.shell.note_early_exit(self.where(part))
            yield Fragment(self.shell.not_set(name, f"{self.where(part)}: ${name} is not set"))
        elif index == "*" and quoted:
            yield (
                self._unknown(part, "IFS changes how this is joined")
                if "IFS" in self.shell.scope.variables
                else Fragment(whole)
            )
        else:
            for number, item in enumerate(value or ()):
                yield from [None] if number else []
                yield replace(item, splits=not quoted)


def _unquoted_text(word: Syntax) -> str:
    """Return a word with an x for each part that is quoted or expanded."""
    return "".join(re.sub(r"\\.", "x", part["Value"]) if part["Type"] == "Lit" else "x" for part in word["Parts"])


def _is_whole_array(part: Syntax) -> bool:
    index = part.get("Index", {}).get("Parts", [{}])[0].get("Value")
    return part["Type"] == "ParamExp" and "@" in (part.get("Param", {}).get("Value"), index)


def _take_spelling(text: str, sources: list[InCommand]) -> tuple[InCommand, ...]:
    """Find a word in the assignments that a value came from, and leave in `sources` what follows it."""
    for number, source in enumerate(sources):
        at = source.excerpt.text.find(text, source.start, source.end)
        if at >= 0:
            sources[: number + 1] = [replace(source, start=at + len(text))]
            return (InCommand(source.excerpt, at, at + len(text)),)
    return ()
