"""Parse a shell script with shfmt, whose tree is documented at https://pkg.go.dev/mvdan.cc/sh/v3/syntax."""

import codecs
import json
import re
import resource
import shlex
import subprocess
from dataclasses import replace
from functools import cache
from importlib import metadata
from itertools import accumulate
from pathlib import Path
from typing import Any

from tqconf.outcomes.errors import HarnessError
from tqconf.recipes.launch_files.places import Excerpt
from tqconf.report.model import OpenQuestion
from tqconf.text.bad_input import BadInput
from tqconf.text.user_files import MIB, check_command_length, check_entries

Syntax = dict[str, Any]  # a node of the tree, with each position as an index into the text

_PROMPT = r"(?m)^[ \t]*(\(\S+\) )?(\S+@\S+:\S*[$#]|\[\S+@\S+ \S+\][$#]|\$) "
_TOO_DEEP = "the script is nested too deeply to be read"
_FENCE = r"(?m)(^[ \t]*```.*)"
_HERE_DOCUMENT = re.compile(r"""<<-? *["'\\]?\w""")
_STARTS_WITH_A_FLAG = re.compile(r"""["']?-""")
_TYPOGRAPHIC_QUOTES = str.maketrans("\u201c\u201d\u2018\u2019", "\"\"''")
_PARSER_BYTES, _TREE_BYTES = 512 * MIB, 64 * MIB
_CUT_OFF = (
    "a shell ends the command above this line, so the server never gets these flags: end each line with a backslash "
    "that nothing follows, not even a space, and leave no comment or blank line between them"
)
_PLAINER = {
    "without closing quote": "this quote has no closing quotation mark",
    "without matching `${`": "a ${ has no closing }",
}


def spelling(excerpt: Excerpt, node: Syntax) -> str:
    return excerpt.text[node["Pos"] : node["End"]]


def with_plain_quotes(excerpt: Excerpt) -> Excerpt:
    """Undo what a web page does to a command: typographic quotes, and spaces that do not break."""
    text = excerpt.text.replace("\u00a0", " ")
    if re.search("[\u201c\u2018]", text) and not re.search("[\"']", text):  # beside plain quotes, they are only text
        text = text.translate(_TYPOGRAPHIC_QUOTES)
    return replace(excerpt, text=text)


def has_outside_here_documents(pattern: str, text: str) -> bool:
    """Tell whether a pattern matches before any here-document starts, in which a script may print any text."""
    found = re.search(pattern, text)
    return found is not None and not _HERE_DOCUMENT.search(text, 0, found.start())


def _without_frame(excerpt: Excerpt) -> Excerpt:
    """Blank out a terminal's prompts, and Markdown's fences with what is outside them."""
    if has_outside_here_documents(_FENCE, excerpt.text):
        parts = re.split(_FENCE, excerpt.text)  # outside, fence, inside, fence, ...
        if len(parts) % 4 == 1:
            text = "".join(part if number % 4 == 2 else re.sub(".", " ", part) for number, part in enumerate(parts))
            excerpt = replace(excerpt, text=text)
        excerpt = excerpt.blanked(_FENCE)
    if has_outside_here_documents(_PROMPT, excerpt.text):
        excerpt = excerpt.blanked(_PROMPT).blanked(r"(?<=\\\n)> ")
    return excerpt


def is_saved_for_windows(path: Path) -> bool:
    """Tell whether a script has the line ends, the mark or the encoding that Windows gives it. bash takes none."""
    try:
        with path.open("rb") as file:
            start = file.read(4096)
    except OSError:
        return False  # reading its text reports that
    return b"\r\n" in start or b"\0" in start or start.startswith(codecs.BOM_UTF8)


def as_meant(excerpt: Excerpt, questions: list[OpenQuestion]) -> Excerpt:
    """Return the script in a user's file, which may be a command that was copied from a terminal or a page.

    A file that starts with `#!` stays as it is. If a shell might be given the file, each repair is a question.
    """
    if excerpt.text.startswith("#!"):
        if (path := excerpt.file.path).is_file() and is_saved_for_windows(path):
            found = (
                "The script was read as if it had not been saved for Windows. As it is, bash does not run it rightly."
            )
            questions.append(OpenQuestion(found, f"dos2unix {shlex.quote(str(path))}"))
        return excerpt
    bare = _without_frame(excerpt)
    plain = with_plain_quotes(bare)
    if bare.text != excerpt.text:  # a terminal pads the lines that are copied from it
        return replace(plain, text=re.sub(r"(?m)(?<!\\)\\[ \t]+$", lambda found: "\\".rjust(len(found[0])), plain.text))
    if plain.text != excerpt.text:
        found = (
            "The file has typographic quotes or non-breaking spaces. They were read as plain ones, unlike in a shell."
        )
        questions.append(OpenQuestion(found, "type those quotes and spaces again"))
    return plain


@cache
def _shfmt() -> Path:
    """Return the program that the package `shfmt-py` installed, whether or not its folder is on the PATH."""
    files = {file.name: file for file in metadata.files("shfmt-py") or ()}
    if not {"RECORD", "shfmt"} <= files.keys():
        raise HarnessError("the package shfmt-py lacks its program, which reads scripts: install that package again")
    return Path(files["RECORD"].locate()).resolve().parents[1] / files["shfmt"]


def _tree_of(excerpt: Excerpt) -> bytes:
    pipe = subprocess.PIPE
    command = [str(_shfmt()), "--language-dialect=bash", "--to-json"]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env={}, cwd="/") as parser:
        assert parser.stdin and parser.stdout and parser.stderr  # noqa: PT018
        resource.prlimit(parser.pid, resource.RLIMIT_DATA, (_PARSER_BYTES, _PARSER_BYTES))
        parser.stdin.write(excerpt.text.encode(errors="replace"))
        parser.stdin.close()
        if not parser.stdout.peek(1):  # type: ignore[attr-defined]
            raise _complaint(excerpt, parser.stderr.read().decode(errors="replace"))
        tree = parser.stdout.read(_TREE_BYTES)
        parser.kill()
    if len(tree) == _TREE_BYTES:
        raise BadInput(_TOO_DEEP)
    return tree


def _complaint(excerpt: Excerpt, message: str) -> BadInput:
    if not (found := re.match(r"(?:<standard input>:)?(\d+):\S+ (.*)", message)):
        return BadInput(_TOO_DEEP)
    line_start = sum(len(line) + 1 for line in excerpt.text.split("\n")[: int(found[1]) - 1])
    cause = next((plain for phrase, plain in _PLAINER.items() if phrase in found[2]), found[2])
    return BadInput(f"{excerpt.where(line_start)} is not valid in a shell: {cause}")


def parse_script(excerpt: Excerpt) -> list[Syntax]:
    """Return a script's statements."""
    excerpt = excerpt.blanked(r"\A(?:[ \t]*(?:#.*)?\n)+")  # a long head of comments need not be parsed
    words = excerpt.text.split()
    check_command_length(sum(map(len, words)), "the script")
    check_entries(len(words), "the script", "words")
    if "\0" in excerpt.text:
        raise BadInput("a command cannot hold a null character")
    index_of = None
    if not excerpt.text.isascii():  # shfmt counts bytes
        offsets = accumulate((len(character.encode(errors="replace")) for character in excerpt.text), initial=0)
        index_of = {offset: index for index, offset in enumerate(offsets)}
    continued: list[int] = []
    flag_lines: list[int] = []  # where a command starts with a flag

    def simplified(node: Syntax) -> Any:
        if "Offset" in node and isinstance(node["Offset"], int) and "Type" not in node:
            return index_of.get(node["Offset"], 0) if index_of else node["Offset"]
        if "Hash" in node and node.get("Text", "").endswith("\\\n"):
            continued.append(excerpt.text.index("\\\n", node["Hash"]))
        if node.get("Type") == "CallExpr" and _STARTS_WITH_A_FLAG.match(excerpt.text, node["Pos"]):
            flag_lines.append(node["Pos"])
        return node

    statements: list[Syntax] = json.loads(_tree_of(excerpt), object_hook=simplified).get("Stmts", [])
    if not continued:
        if cut_off := [start for start in flag_lines if start > statements[0]["Pos"]]:  # a file may hold only flags
            raise BadInput(f"{excerpt.where(min(cut_off))}: {_CUT_OFF}")
        return statements
    # shfmt lets a backslash at the end of a comment continue the command. No shell does.
    return parse_script(excerpt.substituted([(index, index + 1, " ") for index in sorted(set(continued))]))
