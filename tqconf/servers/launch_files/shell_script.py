"""Follow a shell script from top to bottom without running it, and list the commands that it would run.

A condition is decided only if it compares known values. What any other branch or a loop sets is unknown from then on,
and a command in one is marked.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from tqconf.core.user_files import MOST_NESTING, check_entries
from tqconf.servers.launch_files.places import Excerpt, InCommand, Word, texts
from tqconf.servers.launch_files.reading import is_unknown, known_part
from tqconf.servers.launch_files.shell_builtins import assigned, declare, follow_builtin, known_output
from tqconf.servers.launch_files.shell_conditions import chosen_statements, succeeds
from tqconf.servers.launch_files.shell_state import Exited, Fragment, Replaced, Returned, Shell, Value, value_of
from tqconf.servers.launch_files.shell_syntax import (
    Syntax,
    as_typed,
    has_prompts,
    parse_script,
    spelling,
    without_frame,
)
from tqconf.servers.launch_files.shell_words import Expander

T = TypeVar("T")
_TESTS = ("[", "test", "false", "command", "which", "type", "hash", "grep", "pgrep")
_TAKEN_TO_SUCCEED = ("cd", "pushd", "source", ".", "echo", "printf", "set", "unset", "mkdir", "conda", "true", ":")
_SETS_UP_TOOLS = re.compile(r"(.*/)?(\w*activate|conda\.sh|\.?bashrc|\.?(bash_)?profile|setvars\.sh|set_env\.sh)")
_ANY_NAME = r"[A-Za-z_]\w*"
_COMMENT_AFTER_BACKSLASH = re.compile(r"(?<!\\)\\[ \t]+#")
_GIVEN_A_DEFAULT = r"\$\{(\w+):?="


@dataclass
class Call:
    """One command of a script."""

    words: list[Word]
    variables: dict[str, str] = field(default_factory=dict)  # that the script has exported, or set in front of it
    folder: Path | None = None
    uncertain: str | None = None  # why it may not run, or may run more than once
    unseen_variables: str | None = None
    first_word: InCommand | None = None
    redirected: list[str] = field(default_factory=list)  # the files that its input or output is redirected to
    notes: list[str] = field(default_factory=list)
    slips: list[str] = field(default_factory=list)
    placeholder: str | None = None  # where it has something like <model>


def calls_in(shell: Shell, excerpt: Excerpt) -> list[Call]:
    script = _Script(shell, is_pasted=has_prompts(excerpt.text))
    with suppress(Exited, Returned):
        script.read(without_frame(excerpt))
    return script.calls


def _may_fail(excerpt: Excerpt, statement: Syntax) -> bool:
    node = statement.get("Cmd", {})
    if node.get("Type") == "BinaryCmd":
        return node["Op"] != "&&" or _may_fail(excerpt, node["X"]) or _may_fail(excerpt, node["Y"])
    if node.get("Type") == "CallExpr" and "Args" in node:
        return spelling(excerpt, node["Args"][0]) not in _TAKEN_TO_SUCCEED
    if node.get("Type") == "CallExpr":  # an assignment fails if a command in it does
        return re.search(r"\$\(|`", spelling(excerpt, node)) is not None
    return node.get("Type") not in ("DeclClause", None)


class _Script:
    def __init__(self, shell: Shell, *, is_pasted: bool) -> None:
        self.calls: list[Call] = []
        self._shell = shell
        self._is_pasted = is_pasted  # from a terminal, so that no shell will read it as it is
        self._functions: dict[str, tuple[Excerpt, Syntax, str | None]] = {}  # with the branch that defines each
        self._as_written: dict[Excerpt, Excerpt] = {}  # each script before `as_typed`, which keeps every position
        self._depth = 0
        self._last: tuple[Call, Excerpt, Syntax] | None = None  # the command that a line of flags would continue
        self._output: str | None = None  # of the last command, if that is known

    def read(self, excerpt: Excerpt) -> None:
        self._shell.reading.count_script()
        self._as_written[typed := as_typed(excerpt)] = excerpt
        with self._nested():
            self._statements(typed, parse_script(typed))

    @contextmanager
    def _nested(self) -> Iterator[None]:
        self._depth += 1
        check_entries(self._depth, "the script", "levels of functions and scripts", MOST_NESTING)
        try:
            yield
        finally:
            self._depth -= 1

    def _expander(self, excerpt: Excerpt, prefix: Mapping[str, Value] = {}) -> Expander:
        def output_of(statements: list[Syntax]) -> str | None:
            last = self._last
            with self._shell.subshell():
                self._output = ""  # of a substitution that holds only a comment
                self._statements(excerpt, statements)
            self._last = last
            return self._output if len(statements) <= 1 else None

        return Expander(self._shell, excerpt, output_of, prefix)

    # Control

    def _statements(self, excerpt: Excerpt, statements: list[Syntax]) -> None:
        for statement in statements:
            if statement.get("Background") or statement.get("Coprocess"):
                with self._shell.subshell():
                    self._statement(excerpt, statement)
            else:
                self._statement(excerpt, statement)

    def _statement(self, excerpt: Excerpt, statement: Syntax) -> None:
        self._shell.reading.count_step()
        node = statement.get("Cmd", {})
        self._output = None
        if node.get("Type") == "CallExpr":
            self._call(excerpt, statement)
        elif node.get("Type") == "BinaryCmd":
            for name, branch in self._pair(excerpt, node).items():
                with self._shell.perhaps(branch):
                    self._shell.assign(name, self._shell.scope.values.get(name))
        elif node:
            self._last = None
            self._compound(excerpt, node)

    def _compound(self, excerpt: Excerpt, node: Syntax) -> None:
        shell, kind, where = self._shell, node["Type"], excerpt.where(node["Pos"])

        def forget(names: str, part: Syntax, what: str) -> None:
            for name in re.findall(names, spelling(excerpt, part)):
                shell.assign(name, shell.unknown(f"${name} depends on the {what} at {where}"))

        if kind == "DeclClause":
            declare(self._expander(excerpt), node)
        elif kind == "Block":
            self._statements(excerpt, node.get("Stmts", []))
        elif kind == "Subshell":
            with shell.subshell():
                self._statements(excerpt, node.get("Stmts", []))
        elif kind in ("TimeClause", "CoprocClause"):
            self._statements(excerpt, [node["Stmt"]] if "Stmt" in node else [])
        elif kind == "FuncDecl":
            self._functions[node["Name"]["Value"]] = excerpt, node["Body"], shell.doubt
        elif kind == "IfClause":
            self._if(excerpt, node)
        elif kind == "CaseClause" and (chosen := self._decided(chosen_statements, excerpt, node)) is not None:
            with shell.as_guard():
                self._statements(excerpt, chosen)
        elif kind == "CaseClause":
            forget(_GIVEN_A_DEFAULT, node["Word"], "branch")
            with shell.perhaps(f"the branch at {where}"):
                for item in node.get("Items", []):
                    self._statements(excerpt, item.get("Stmts", []))
        elif kind in ("WhileClause", "ForClause"):
            with shell.perhaps(f"the loop at {where}"):
                if loop := node.get("Loop"):
                    forget(_ANY_NAME, loop.get("Name", loop), "loop")
                    forget(_GIVEN_A_DEFAULT, loop, "loop")
                self._statements(excerpt, node.get("Cond", []) + node.get("Do", []))
        elif kind == "TestClause":
            forget(_GIVEN_A_DEFAULT, node, "condition")
        elif kind in ("ArithmCmd", "LetClause") and re.search(r"\+\+|--|[^=!<>]=[^=]", spelling(excerpt, node)):
            forget(_ANY_NAME, node, "arithmetic")

    def _decided(self, decide: Callable[[Expander, Syntax], T | None], excerpt: Excerpt, node: Syntax) -> T | None:
        """Decide a condition without following any command in it. In a loop, a later round may decide otherwise."""
        return None if self._shell.doubt else decide(Expander(self._shell, excerpt, lambda _: None, {}), node)

    def _if(self, excerpt: Excerpt, node: Syntax) -> None:
        while node:
            conditions = node.get("Cond", [])  # an `else` has none
            is_taken = self._decided(succeeds, excerpt, conditions[0]) if conditions else True
            if is_taken is None or len(conditions) > 1:
                break
            if is_taken:
                with self._shell.as_guard():
                    self._statements(excerpt, node.get("Then", []))
                return
            node = node.get("Else", {})
        if node:
            self._statements(excerpt, node["Cond"])
            with self._shell.perhaps(f"the branch at {excerpt.where(node['Pos'])}"):
                self._statements(excerpt, node.get("Then", []))
                while node := node.get("Else", {}):
                    self._statements(excerpt, node.get("Cond", []) + node.get("Then", []))

    def _pair(self, excerpt: Excerpt, node: Syntax) -> dict[str, str]:
        """Follow `a | b`, `a && b` or `a || b`. Within a chain of `&&`, a command that is no test succeeds.

        Return the variables that are set only if one does, each with that condition.
        """
        shell, first, second = self._shell, node["X"], node["Y"]
        branch = f"the condition at {excerpt.where(node['Pos'])}"
        if node["Op"] in ("|", "|&"):
            for side in (first, second):
                with shell.subshell():
                    self._statement(excerpt, side)
        elif (result := self._decided(succeeds, excerpt, first)) is not None:
            with shell.as_guard():
                self._statements(excerpt, [second] if result == (node["Op"] == "&&") else [])
        elif node["Op"] == "||" or self._is_test(excerpt, first):
            self._statement(excerpt, first)
            with shell.perhaps(branch):
                self._statement(excerpt, second)
        elif not _may_fail(excerpt, first):
            self._statements(excerpt, [first, second])
        else:
            in_doubt = {}
            if first["Cmd"]["Type"] == "BinaryCmd":
                in_doubt = self._pair(excerpt, first["Cmd"])
            else:
                self._statement(excerpt, first)
            before = dict(shell.scope.values)
            try:
                with suppress(Exited):
                    self._statement(excerpt, second)
            except Returned:
                shell.scope.may_have_returned = branch
            changed = [name for name, value in shell.scope.values.items() if before.get(name, ()) is not value]
            return dict.fromkeys([name for name in changed if name != "PWD"], branch) | in_doubt
        return {}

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
        name = spelling(excerpt, node["Args"][0])
        return name in _TESTS or name in self._functions or name.lstrip('"').startswith("$")

    # Commands

    def _call(self, excerpt: Excerpt, statement: Syntax) -> None:
        shell, node = self._shell, statement["Cmd"]
        if "Args" not in node:
            for assignment in node["Assigns"]:
                shell.assign(assignment["Name"]["Value"], assigned(self._expander(excerpt), assignment))
            self._last = self._output = None
            return
        prefix = self._prefix(excerpt, node.get("Assigns", []))
        expander = self._expander(excerpt, prefix)
        words = expander.words(node["Args"])
        self._output = None
        if not words:
            return
        if words[0].text.startswith("-") and self._last:
            call = self._continue(excerpt, node, words)
        elif self._follows_itself(words, prefix):
            self._last = None
            return
        else:
            call = Call(
                words,
                variables=shell.environment() | {name: value[0].text for name, value in prefix.items() if value},
                folder=shell.scope.folder,
                uncertain=shell.doubt,
                unseen_variables=shell.scope.overwritten,
                first_word=InCommand(excerpt, node["Args"][0]["Pos"], node["Args"][0]["End"]),
            )
            self.calls.append(call)
        self._last = call, excerpt, node
        call.notes = list(shell.assumptions(call.variables))
        if call.words is not words:
            call.notes.append(f"{call.words[0].where}: read with the flags below it, although no backslash joins them")
        for name in [] if self._is_pasted else expander.used_from_prefix:
            call.slips.append(f"{words[0].where}: a shell expands ${name} before it sets it: set it on a line above")
        written = self._as_written[excerpt].text
        if not self._is_pasted and (found := _COMMENT_AFTER_BACKSLASH.search(written, node["Pos"], node["End"])):
            call.slips.append(
                f"{excerpt.where(found.start())}: a backslash before a comment continues no line, so the server never "
                "gets the flags below: move the comment above the command"
            )
        for redirect in statement.get("Redirs", []):
            target = known_part(expander.value(redirect.get("Word")).text)
            call.redirected.append(target)
            if redirect["Op"] == "<" and excerpt.text.startswith(">", redirect["End"]):
                call.placeholder = f"{excerpt.where(redirect['Pos'])}: <{target}> is a placeholder"
        if words[0].text == "exec" and len(words) > 1 and not shell.doubt:
            raise Replaced

    def _prefix(self, excerpt: Excerpt, assignments: list[Syntax]) -> dict[str, Value]:
        """Return the variables that are set in front of a command. Each sees those before it."""
        prefix: dict[str, Value] = {}
        if assignments:
            with self._shell.subshell():
                for assignment in assignments:
                    name = assignment["Name"]["Value"]
                    prefix[name] = self._shell.scope.values[name] = assigned(self._expander(excerpt), assignment)
                    self._shell.scope.set_since.add(name)
        return prefix

    def _continue(self, excerpt: Excerpt, node: Syntax, words: list[Word]) -> Call:
        """Give a line that starts with a flag to the command above, as was meant. A shell would not."""
        assert self._last
        call, its_excerpt, its_node = self._last
        call.words += words
        check_entries(len(call.words), "the command", "words")
        gap = excerpt.text[its_node["End"] : node["Pos"]] if its_excerpt is excerpt else "#"
        # Pasting adds blank lines, or loses all backslashes. A comment, or one lost backslash, is a slip in a script.
        lost_one = "\\" not in gap and "\\\n" in excerpt.text
        is_run_by_a_shell = excerpt.text.startswith("#!") or not excerpt.is_the_main_file
        if not self._is_pasted and ("#" in gap or lost_one or is_run_by_a_shell):
            call.slips.append(
                f"{words[0].where}: a shell ends the command above this line, so the server never gets these flags: "
                "end each line with a backslash, and leave no comment or blank line between them"
            )
        return call

    def _follows_itself(self, words: list[Word], prefix: Mapping[str, Value]) -> bool:
        """Follow a command that starts no program, and tell whether this was one."""
        name, where = words[0].text, words[0].where
        if name in self._functions:
            excerpt, body, defined_in = self._functions[name]
            with self._shell.in_function(value_of(words[1:]), prefix), self._shell.perhaps(defined_in), self._nested():
                self._statement(excerpt, body)
            self._output = None
        elif name in ("source", ".") and len(words) > 1 and not _SETS_UP_TOOLS.fullmatch(words[1].text):
            self._source(words[1].text, where)
        elif name == "eval":
            self._eval(words[1:], where)
        else:
            self._output = known_output(self._shell, words)
            return self._output is not None or follow_builtin(self._shell, words)
        return True

    def _source(self, name: str, where: str) -> None:
        shell = self._shell
        path = shell.scope.folder / name if shell.scope.folder else Path(name)
        if shell.sees_files and path.is_absolute() and not is_unknown(name) and os.path.isfile(path):
            outer = shell.scope.values["BASH_SOURCE"]
            shell.scope.values["BASH_SOURCE"] = (Fragment(str(path)),)
            try:
                with shell.until_return():
                    self.read(shell.reading.file(path).excerpt())
            finally:
                shell.scope.values["BASH_SOURCE"] = outer
        else:
            shell.overwrite(f"{where} takes variables from {known_part(name, '?')}, which is not at hand")

    def _eval(self, words: list[Word], where: str) -> None:
        text = " ".join(texts(words))
        if known_part(text).strip() and (place := words[0].used_at):
            self.read(place.inside(text))
        if is_unknown(text):  # as in eval "$(conda shell.bash hook)"
            self._shell.overwrite(f"`eval` at {where} may set any variable")
