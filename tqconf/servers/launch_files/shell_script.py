"""Follow a shell script from top to bottom without running it, and list the commands that it would run.

No condition is ever decided. What a branch or a loop sets is unknown from then on, and a command in one is marked.
"""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tqconf.core.errors import BadInput
from tqconf.core.redaction import remember
from tqconf.core.user_files import MOST_NESTING, check_command_length, check_entries
from tqconf.servers.launch_files.places import Excerpt, InCommand, Word, texts
from tqconf.servers.launch_files.reading import Reading, is_unknown, known_part
from tqconf.servers.launch_files.shell_syntax import PROMPT, TOO_DEEP, Syntax, as_typed, parse_script, without_frame
from tqconf.servers.launch_files.shell_words import Expander, Fragment, Value, Variables

_TESTS = ("[", "test", "false", "command", "which", "type", "hash", "grep", "pgrep")
_SETTING_THEIR_ARGUMENTS = ("read", "mapfile", "readarray", "getopts")
_SETS_UP_TOOLS = re.compile(r"(.*/)?(\w*activate|conda\.sh|\.?bashrc|\.?(bash_)?profile|setvars\.sh|set_env\.sh)")


@dataclass
class Call:
    """One command of a script."""

    words: list[Word]
    variables: dict[str, str]  # that the script has exported, or set in front of it
    folder: Path | None
    uncertain: str | None  # why it may not run, or may run more than once
    unseen_variables: str | None
    redirected: list[str]  # the files that its input or output is redirected to
    first_word: InCommand | None
    notes: list[str] = field(default_factory=list)
    slips: list[str] = field(default_factory=list)
    placeholder: str | None = None  # where it has something like <model>


class _Stop(Exception):
    """The script or the function ends here for certain. The argument is `exit` or `return`."""


class Script:
    def __init__(
        self, reading: Reading, inherited: Mapping[str, str], folder: Path | None, arguments: Sequence[Word] | None
    ) -> None:
        """`folder` is where it starts, or None in a container. `arguments` start with $0, and are None if not known."""
        self.calls: list[Call] = []
        self._reading = reading
        self._scope = Variables(inherited)
        self._folder = folder
        self._sees_files = folder is not None
        self._functions: dict[str, tuple[Excerpt, Syntax]] = {}
        self._locals: list[dict[str, Value | None]] = []  # for each running function, the values to restore
        self._uncertain: str | None = None
        self._may_have_returned: str | None = None
        self._exports_all = False
        self._looked_up: dict[str, bool] = {}
        self._depth = 0
        self._last: tuple[Call, Excerpt, Syntax] | None = None
        self._is_pasted = False
        self._output: str | None = None  # of the last command, if that is known
        self._scope.values["0"] = self._scope.values["BASH_SOURCE"] = (Fragment(str(reading.path.absolute())),)
        self._scope.values["PWD"] = (Fragment(str(Path.cwd())),)
        if arguments is not None:
            self._scope.values["0"] = _value_of(arguments[:1]) or None
            self._scope.values["@"] = _value_of(arguments[1:])

    def follow(self, excerpt: Excerpt, unseen_variables: str | None = None) -> list[Call]:
        self._is_pasted = re.search(PROMPT, excerpt.text) is not None
        if unseen_variables:
            self._scope.overwritten = self._reading.unknown(unseen_variables)
        try:
            self._read(without_frame(excerpt))
        except _Stop:
            pass
        except RecursionError:
            raise BadInput(TOO_DEEP) from None
        return self.calls

    def _read(self, excerpt: Excerpt) -> None:
        self._reading.count_script()
        excerpt = as_typed(excerpt)
        with self._nested():
            self._statements(excerpt, parse_script(excerpt))

    # Control

    @contextmanager
    def _nested(self) -> Iterator[None]:
        self._depth += 1
        check_entries(self._depth, "the script", "levels of functions and scripts", MOST_NESTING)
        try:
            yield
        finally:
            self._depth -= 1

    @contextmanager
    def _perhaps(self, excerpt: Excerpt, node: Syntax, what: str) -> Iterator[None]:
        before = self._uncertain
        self._uncertain = before or f"the {what} at {excerpt.where(node['Pos'])}"
        try:
            yield
        finally:
            self._uncertain = before

    @contextmanager
    def _subshell(self) -> Iterator[None]:
        scope, folder, returned = self._scope, self._folder, self._may_have_returned
        self._scope = scope.copy()
        try:
            yield
        except _Stop:
            pass
        finally:
            self._scope, self._folder, self._may_have_returned = scope, folder, returned

    @property
    def _doubt(self) -> str | None:
        return self._uncertain or self._may_have_returned

    def _statements(self, excerpt: Excerpt, statements: list[Syntax]) -> None:
        for statement in statements:
            if statement.get("Background") or statement.get("Coprocess"):
                with self._subshell():
                    self._statement(excerpt, statement)
            else:
                self._statement(excerpt, statement)

    def _statement(self, excerpt: Excerpt, statement: Syntax) -> None:
        self._reading.count_step()
        node = statement.get("Cmd", {})
        kind = node.get("Type")
        self._output = None
        if kind == "CallExpr":
            self._call(excerpt, statement)
            return
        if kind == "BinaryCmd":
            self._pair(excerpt, node)
            return
        self._last = None
        if kind == "DeclClause":
            self._declare(excerpt, node)
        elif kind == "Block":
            self._statements(excerpt, node.get("Stmts", []))
        elif kind == "Subshell":
            with self._subshell():
                self._statements(excerpt, node.get("Stmts", []))
        elif kind in ("TimeClause", "CoprocClause"):
            self._statements(excerpt, [node["Stmt"]] if "Stmt" in node else [])
        elif kind == "FuncDecl":
            self._functions[node["Name"]["Value"]] = excerpt, node["Body"] | {"DefinedIn": self._doubt}
        elif kind == "IfClause":
            self._statements(excerpt, node["Cond"])
            with self._perhaps(excerpt, node, "branch"):
                self._statements(excerpt, node.get("Then", []))
                while node := node.get("Else"):
                    self._statements(excerpt, node.get("Cond", []) + node.get("Then", []))
        elif kind == "CaseClause":
            with self._perhaps(excerpt, node, "branch"):
                for item in node.get("Items", []):
                    self._statements(excerpt, item.get("Stmts", []))
        elif kind in ("WhileClause", "ForClause"):
            with self._perhaps(excerpt, node, "loop"):
                if loop := node.get("Loop"):
                    self._forget(excerpt, loop.get("Name", loop), "the loop")
                self._statements(excerpt, node.get("Cond", []) + node.get("Do", []))
        elif kind in ("ArithmCmd", "LetClause") and re.search(r"\+\+|--|[^=!<>]=[^=]", _spelling(excerpt, node)):
            self._forget(excerpt, node, "the arithmetic")

    def _pair(self, excerpt: Excerpt, node: Syntax) -> None:
        """Follow `a | b`, `a && b` or `a || b`. A command that is no test is taken to succeed."""
        if node["Op"] in ("|", "|&"):
            for side in (node["X"], node["Y"]):
                with self._subshell():
                    self._statement(excerpt, side)
            return
        self._statement(excerpt, node["X"])
        if node["Op"] == "&&" and not self._is_test(excerpt, node["X"]):
            self._statement(excerpt, node["Y"])
        else:
            with self._perhaps(excerpt, node, "condition"):
                self._statement(excerpt, node["Y"])

    def _is_test(self, excerpt: Excerpt, statement: Syntax) -> bool:
        node = statement.get("Cmd", {})
        if statement.get("Negated") or node.get("Type") in ("TestClause", "ArithmCmd"):
            return True
        if node.get("Type") == "BinaryCmd":
            return self._is_test(excerpt, node["Y"]) or (node["Op"] == "&&" and self._is_test(excerpt, node["X"]))
        if node.get("Type") in ("Block", "Subshell"):
            return any(self._is_test(excerpt, last) for last in node.get("Stmts", [])[-1:])
        if node.get("Type") != "CallExpr" or "Args" not in node:
            return False
        name = _spelling(excerpt, node["Args"][0])
        return name in _TESTS or name in self._functions or name.lstrip('"').startswith("$")

    # Variables

    def _expander(self, excerpt: Excerpt, prefix: Mapping[str, Value] = {}) -> Expander:
        def output_of(statements: list[Syntax]) -> str | None:
            last = self._last
            with self._subshell():
                self._output = ""  # of a substitution that holds only a comment
                self._statements(excerpt, statements)
            self._last = last
            return self._output if len(statements) <= 1 else None

        return Expander(
            self._reading,
            excerpt,
            self._scope,
            assign=self._set,
            output_of=output_of,
            looked_up=self._looked_up,
            prefix=prefix,
        )

    def _set(self, name: str, value: Value | None) -> None:
        check_command_length(sum(len(item.text) for item in value or ()))
        for item in value or ():
            if not is_unknown(item.text):
                remember({name: item.text})
        if self._doubt:  # the text stays between the marks, so that a server's command is still seen in it
            mark = self._reading.unknown(f"${name} depends on {self._doubt}")
            value = tuple(Fragment(f"{mark}{known_part(item.text)}{mark}") for item in value or [Fragment("")])
        self._scope.values[name] = value
        self._scope.set_since.add(name)
        if self._exports_all and name != "@":
            self._scope.exported.add(name)

    def _forget(self, excerpt: Excerpt, node: Syntax, what: str) -> None:
        """Make every variable that a part of the script names unknown."""
        for name in re.findall(r"[A-Za-z_]\w*", _spelling(excerpt, node)):
            reason = f"${name} depends on {what} at {excerpt.where(node['Pos'])}"
            self._set(name, (Fragment(self._reading.unknown(reason)),))

    def _assigned(self, excerpt: Excerpt, node: Syntax) -> Value:
        name = node["Name"]["Value"]
        expander = self._expander(excerpt)
        before = expander.lookup(name) or () if node.get("Append") else ()
        items = node.get("Array", {}).get("Elems", [])
        if "Index" in node or any("Index" in item for item in items):
            reason = f"{excerpt.where(node['Pos'])}: the suite does not follow the items of ${name} one by one"
            return (Fragment(self._reading.unknown(reason)),)
        if "Array" in node:
            return before + _value_of(expander.words([item["Value"] for item in items]))
        new = expander.value(node.get("Value"))
        if before:
            return Fragment(before[0].text + new.text, written=(before[0].written + new.written)[-50:]), *before[1:]
        return new, *(self._scope.values.get(name) or ())[1:]

    def _declare(self, excerpt: Excerpt, node: Syntax) -> None:
        """Follow `export`, `local`, `declare` and the like."""
        variant = node["Variant"]["Value"]
        options = ""
        settings: list[tuple[str, Value | None]] = []  # all are expanded before the first is set
        for argument in node.get("Args", []):
            if "Name" in argument:
                settings.append(
                    (argument["Name"]["Value"], None if argument.get("Naked") else self._assigned(excerpt, argument))
                )
                continue
            for word in self._expander(excerpt).words([argument["Value"]]):
                name, equals, text = word.text.partition("=")
                if name.isidentifier():
                    settings.append((name, (Fragment(text),) if equals else None))
                elif is_unknown(name):
                    self._overwrite(f"{word.where} may set any variable")
                else:
                    options += name
        for name, value in settings:
            if self._locals and variant != "export" and variant != "readonly" and "g" not in options:
                self._locals[-1].setdefault(name, self._expander(excerpt).lookup(name))
                self._set(name, value)
            elif value is not None:
                self._set(name, value)
            if variant != "export" and set(options) & set("nilu"):  # these change what is assigned later
                self._overwrite(f"{excerpt.where(node['Pos'])}: the suite does not follow `{variant} {options}`")
            if "n" in options or "+x" in options:
                self._scope.exported.discard(name)
            elif variant == "export" or "x" in options:
                self._scope.exported.add(name)

    def _overwrite(self, reason: str) -> None:
        self._scope.overwritten = self._reading.unknown(reason)
        self._scope.set_since = set()

    def _environment(self) -> dict[str, str]:
        scope = self._scope
        names = [name for name in scope.values if name in scope.exported or name in scope.inherited]
        return {name: value[0].text for name in names if name != "PWD" and (value := scope.values[name])}

    # Commands

    def _call(self, excerpt: Excerpt, statement: Syntax) -> None:
        node = statement["Cmd"]
        if "Args" not in node:
            for assignment in node["Assigns"]:
                self._set(assignment["Name"]["Value"], self._assigned(excerpt, assignment))
            self._last = self._output = None
            return
        prefix: dict[str, Value] = {}
        if "Assigns" in node:
            with self._subshell():
                for assignment in node["Assigns"]:
                    name = assignment["Name"]["Value"]
                    prefix[name] = self._scope.values[name] = self._assigned(excerpt, assignment)
                    self._scope.set_since.add(name)
        expander = self._expander(excerpt, prefix)
        words = expander.words(node["Args"])
        self._output = None
        if not words:
            return
        if words[0].text.startswith("-") and self._last:
            call = self._continue(excerpt, node, words)
        elif words[0].text in self._functions:
            self._function(words, prefix)
            return
        elif self._builtin(words):
            self._last = None
            return
        else:
            variables = self._environment() | {name: value[0].text for name, value in prefix.items() if value}
            unseen = self._reading.why_unknown(self._scope.overwritten or "")
            first_word = InCommand(excerpt, node["Args"][0]["Pos"], node["Args"][0]["End"])
            call = Call(words, variables, self._folder, self._doubt, unseen, [], first_word)
            self.calls.append(call)
        self._last = call, excerpt, node
        call.notes = [note for note in call.notes if note.startswith("line ")] + self._assumptions(call)
        for name in expander.used_from_prefix if not self._is_pasted else []:
            call.slips.append(f"{words[0].where}: a shell expands ${name} before it sets it: set it on a line above")
        for redirect in statement.get("Redirs", []):
            target = known_part(expander.value(redirect.get("Word")).text)
            call.redirected.append(target)
            if redirect["Op"] == "<" and excerpt.text.startswith(">", redirect["End"]):
                call.placeholder = f"{excerpt.where(redirect['Pos'])}: <{target}> is a placeholder"
        if words[0].text == "exec" and len(words) > 1 and not self._doubt:
            raise _Stop("exit")

    def _continue(self, excerpt: Excerpt, node: Syntax, words: list[Word]) -> Call:
        """Give a line that starts with a flag to the command above, as was meant. A shell would not."""
        assert self._last
        call, its_excerpt, its_node = self._last
        call.words += words
        check_entries(len(call.words), "the command", "words")
        gap = excerpt.text[its_node["End"] : node["Pos"]] if its_excerpt is excerpt else "#"
        # Pasting adds blank lines, or loses all backslashes. A comment, or one lost backslash, is a slip in a script.
        lost_one = "\\" not in gap and "\\\n" in excerpt.text
        if not self._is_pasted and ("#" in gap or lost_one or excerpt.text.startswith("#!")):
            call.slips.append(
                f"{words[0].where}: a shell ends the command above this line, so the server never gets these flags: "
                "end each line with a backslash, and leave no comment or blank line between them"
            )
        return call

    def _assumptions(self, call: Call) -> list[str]:
        notes = []
        if "@" in self._looked_up:
            notes.append("read as if the script were given no arguments")
        if unset := [name for name, is_set in self._looked_up.items() if not is_set and name not in ("@", "HOME")]:
            notes.append(f"read with these variables not set: {', '.join(unset[:20])}")
        taken = [name for name, is_set in self._looked_up.items() if is_set and not re.search("HOME|PATH|USER", name)]
        if taken and self._sees_files:
            notes.append(f"read with these variables from your environment: {', '.join(taken[:20])}")
        if kept := [name for name in self._scope.values if name.startswith("VLLM_") and name not in call.variables]:
            notes.append(f"these variables are not exported, so the server does not get them: {', '.join(kept[:20])}")
        return notes

    def _function(self, words: list[Word], prefix: Mapping[str, Value]) -> None:
        excerpt, body = self._functions[words[0].text]
        scope, uncertain, returned = self._scope, self._uncertain, self._may_have_returned
        had = {name: scope.values[name] for name in scope.values}
        exported = set(scope.exported)
        self._locals.append({name: had.get(name) for name in ("@", *prefix)})
        scope.values |= {"@": _value_of(words[1:]), **prefix}
        scope.exported |= set(prefix)
        scope.set_since |= set(prefix)
        self._uncertain = uncertain or body["DefinedIn"]
        try:
            with self._nested():
                self._statement(excerpt, body)
        except _Stop as stop:
            if stop.args[0] == "exit":
                raise
        finally:
            for name, value in self._locals.pop().items():
                scope.values[name] = value
                if name not in had:
                    del scope.values[name]
                if name not in exported:
                    scope.exported.discard(name)
            self._uncertain, self._may_have_returned = uncertain, returned
            self._last = self._output = None

    def _builtin(self, words: list[Word]) -> bool:
        """Follow a command that changes the shell's own state, and tell whether this was one."""
        name, *arguments = texts(words)
        where = words[0].where
        operands = [argument for argument in arguments if not argument.startswith("-")]
        if name in ("exit", "return") and not self._doubt:
            raise _Stop(name)
        if name == "return":
            self._may_have_returned = self._doubt
        elif name in ("cd", "pushd", "popd"):
            self._change_folder(operands[0] if operands else None, where)
        elif name == "pwd":
            self._output = (self._scope.values["PWD"] or [Fragment("")])[0].text
        elif name == "dirname" and len(operands) == 1 and not is_unknown(operands[0]):
            self._output = os.path.dirname(operands[0].rstrip("/")) or "."
        elif name in ("realpath", "readlink") and len(operands) == 1 and self._folder and not is_unknown(operands[0]):
            self._output = os.path.realpath(self._folder / operands[0])
        elif name == "set":
            self._set_options(words[1:])
        elif name == "shift":
            given = self._scope.values.get("@") or ()
            is_plain = not arguments and not any(is_unknown(item.text) for item in given)
            if given:
                self._set("@", given[1:] if is_plain else (Fragment(self._reading.unknown(f"{where} shifts $@")),))
        elif name == "unset":
            for variable in operands:
                self._set(variable, None)
        elif name in _SETTING_THEIR_ARGUMENTS or (name == "printf" and "-v" in arguments):
            for variable in filter(str.isidentifier, [*operands, "REPLY", "OPTARG"]):
                self._set(variable, (Fragment(self._reading.unknown(f"${variable} is set by `{name}` at {where}")),))
        elif name in ("source", ".") and arguments:
            return self._source(arguments[0], where)
        elif name == "eval":
            self._eval(words[1:], where)
        else:
            return name == "exit"
        return True

    def _change_folder(self, target: str | None, where: str) -> None:
        is_known = target and not is_unknown(target) and not self._doubt
        self._folder = self._folder / target if self._folder and target and is_known else None
        folder = os.path.abspath(self._folder) if self._folder else self._reading.unknown(f"{where} changes the folder")
        self._scope.values["PWD"] = (Fragment(folder),)

    def _set_options(self, words: list[Word]) -> None:
        for number, word in enumerate(words):
            before = words[number - 1].text if number else ""
            if re.fullmatch(r"[-+]\w*o", before):
                self._exports_all = before[0] == "-" if word.text == "allexport" else self._exports_all
            elif not re.fullmatch(r"[-+]\w+", word.text):
                self._set("@", _value_of(words[number + (word.text == "--") :]))
                return
            elif "a" in word.text:
                self._exports_all = word.text[0] == "-"

    def _source(self, name: str, where: str) -> bool:
        """Read the file that `source` names. One that sets up tools counts as a program that runs first."""
        if _SETS_UP_TOOLS.fullmatch(name):
            return False
        path = self._folder / name if self._folder else Path(name)
        if self._sees_files and path.is_absolute() and not is_unknown(name) and os.path.isfile(path):
            returned = self._may_have_returned
            try:
                self._read(self._reading.file(path).excerpt())
            except _Stop as stop:
                if stop.args[0] == "exit":
                    raise
            self._may_have_returned = returned
        else:
            self._overwrite(f"{where} takes variables from {known_part(name, '?')}, which is not at hand")
        return True

    def _eval(self, words: list[Word], where: str) -> None:
        text = " ".join(texts(words))
        if not known_part(text).strip():  # as in eval "$(conda shell.bash hook)"
            self._overwrite(f"`eval` at {where} may set any variable")
        elif place := words[0].used_at:
            self._read(place.inside(text))


def _spelling(excerpt: Excerpt, node: Syntax) -> str:
    return excerpt.text[node["Pos"] : node["End"]]


def _value_of(words: Sequence[Word]) -> Value:
    return tuple(
        Fragment(word.text, written=(word.place,) if isinstance(word.place, InCommand) else ()) for word in words
    )


def assignment(name: str, value: str) -> str:
    return f"{name}={shlex.quote(value)}"
