"""Follow a shell script from top to bottom without running it, and hand over each command that it would run.

A condition is decided only if it compares known values. What any other branch or a loop sets is unknown from then on,
and a command in one is marked.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import TypeVar

from tqconf.recipes.launch_files.context import NotFollowed, is_unknown, known_part, refusal
from tqconf.recipes.launch_files.environment import Environment
from tqconf.recipes.launch_files.places import Excerpt, InCommand, Word, texts
from tqconf.recipes.launch_files.shell_builtins import assignment_of, declare, follow_builtin, known_output
from tqconf.recipes.launch_files.shell_conditions import chosen_statements, is_a_test, may_fail, only_compares, succeeds
from tqconf.recipes.launch_files.shell_state import (
    Exited,
    Fragment,
    Function,
    Replaced,
    Returned,
    Shell,
    Value,
    Variable,
    value_of,
)
from tqconf.recipes.launch_files.shell_syntax import Syntax, is_saved_for_windows, parse_script, spelling
from tqconf.recipes.launch_files.shell_words import Expander
from tqconf.text.user_files import MOST_NESTING, check_entries

T = TypeVar("T")
_ACTIVATES_PYTHON = re.compile(r"(.*/)?(activate|conda\.sh)")  # it chooses a build, and sets nothing else of a server's
_ANY_NAME = r"[A-Za-z_]\w*"
_WRITING = (">", ">>", ">|", "&>", "&>>", ">&", "<>")


@dataclass
class Call:
    """One command of a script. One without words only writes to files."""

    words: list[Word]
    text: str  # as it is written
    environment: Callable[[], Environment]  # only valid until the script goes on
    folder: Path | None = None
    has_moved: bool = False  # whether the script has left the folder that it started in
    uncertain: str | None = None  # why it may not run, or may run more than once
    first_word: InCommand | None = None
    written_files: list[str] = field(default_factory=list)  # that its output is redirected to
    placeholder: str | None = None  # where it has something like <model>
    sourced_by: str | None = None  # the `source` command that reads the file which it is in


def follow_script(shell: Shell, excerpt: Excerpt, run: Callable[[Call], None]) -> None:
    with suppress(Exited, Returned):
        _Script(shell, run).read(excerpt)


def _text_of(excerpt: Excerpt, statement: Syntax) -> str:
    return " ".join(spelling(excerpt, statement).replace("\\\n", " ").split()).rstrip(" ;&")


class _Script:
    def __init__(self, shell: Shell, run: Callable[[Call], None]) -> None:
        self._shell = shell
        self._run = run
        self._depth = 0
        self._sourced_by: str | None = None
        self._output: str | None = None  # of the last command, if that is known
        self._is_tested = False  # whether a failure here only decides a condition, so that `set -e` ignores it

    def read(self, excerpt: Excerpt) -> None:
        self._shell.file_context.count_script()
        if self._shell.program == "zsh":
            self._shell.needs_bash("the script", excerpt.where(0))
        with self._nested():
            self._statements(excerpt, parse_script(excerpt))

    @contextmanager
    def _nested(self) -> Iterator[None]:
        self._depth += 1
        check_entries(self._depth, "the script", "levels of functions and scripts", MOST_NESTING)
        try:
            yield
        finally:
            self._depth -= 1

    @contextmanager
    def _tested(self) -> Iterator[None]:
        before, self._is_tested = self._is_tested, True
        try:
            yield
        finally:
            self._is_tested = before

    def _expander(self, excerpt: Excerpt, prefix: Mapping[str, Value] = {}) -> Expander:
        def output_of(statements: list[Syntax]) -> str | None:
            with self._shell.subshell(), self._tested():
                self._output = ""  # of a substitution that holds only a comment
                self._statements(excerpt, statements)
            self._shell.has_failed = False
            return self._output if len(statements) <= 1 else None

        return Expander(self._shell, excerpt, output_of, prefix)

    # Control

    def _statements(self, excerpt: Excerpt, statements: list[Syntax]) -> None:
        for statement in statements:
            if statement.get("Background") or statement.get("Coprocess"):
                with self._shell.subshell(), self._tested():
                    self._statement(excerpt, statement)
            else:
                self._statement(excerpt, statement)

    def _statement(self, excerpt: Excerpt, statement: Syntax) -> None:
        shell, node = self._shell, statement.get("Cmd", {})
        shell.file_context.count_step()
        self._output, shell.has_failed = None, False
        if node.get("Type") == "CallExpr" and "Args" in node:
            self._call(excerpt, statement)
        else:
            self._hand_over(excerpt, statement, [], {})
            if node.get("Type") == "BinaryCmd":
                for name, (old, branch) in self._pair(excerpt, node).items():
                    shell.scope.variables[name] = shell.either(name, old, shell.variable(name), branch)
            elif node:
                self._compound(excerpt, node)
        is_one_command = (
            node.get("Type") in ("CallExpr", "TestClause", "ArithmCmd", "Subshell") or node.get("Op") == "|"
        )
        if is_one_command and not statement.get("Negated"):
            self._check_failure(excerpt, statement)

    def _check_failure(self, excerpt: Excerpt, statement: Syntax) -> None:
        """Follow `set -e`, as far as a command is known to fail."""
        shell = self._shell
        if "e" in shell.scope.options and not self._is_tested and not shell.unknown_cause:
            is_test = is_a_test(excerpt, statement, shell.scope.functions) and not shell.has_failed
            if shell.has_failed or (is_test and self._decided(succeeds, excerpt, statement) is False):
                shell.has_failed = False
                with shell.as_guard(excerpt.where(statement["Pos"])):
                    raise Exited

    def _compound(self, excerpt: Excerpt, node: Syntax) -> None:
        shell, kind, where = self._shell, node["Type"], excerpt.where(node["Pos"])
        expander = self._expander(excerpt)

        def forget(part: Syntax, what: str) -> None:
            for name in re.findall(_ANY_NAME, spelling(excerpt, part)):
                if not shell.variable(name).is_readonly:
                    shell.assign(name, shell.unknown(f"${name} depends on the {what} at {where}"))

        if kind == "CallExpr":
            for assignment in node["Assigns"]:
                assignment_of(self._expander(excerpt), assignment).make(shell)
            self._output = None
        elif kind == "DeclClause":
            declare(expander, node)
        elif kind == "Block":
            self._statements(excerpt, node.get("Stmts", []))
        elif kind == "TimeClause":
            self._statements(excerpt, [node["Stmt"]] if "Stmt" in node else [])
        elif kind in ("Subshell", "CoprocClause"):
            with shell.subshell():
                self._statements(excerpt, [node["Stmt"]] if "Stmt" in node else node.get("Stmts", []))
        elif kind == "FuncDecl":
            name = node["Name"]["Value"]
            earlier = shell.scope.functions.get(name, []) if shell.unknown_cause else []
            check_entries(len(earlier), "the script", "definitions of one function", 200)
            shell.scope.functions[name] = [*earlier, Function(excerpt, node["Body"], shell.unknown_cause)]
        elif kind == "IfClause":
            self._if(excerpt, node)
        elif kind == "CaseClause" and (chosen := self._decided(chosen_statements, excerpt, node)) is not None:
            with shell.as_guard(where):
                self._statements(excerpt, chosen)
        elif kind == "CaseClause":
            expander.pass_over([node["Word"], *(item["Patterns"] for item in node.get("Items", []))])
            with shell.perhaps(self._branch(f"the branch at {where}", excerpt, [node["Word"]])):
                for item in node.get("Items", []):
                    self._statements(excerpt, item.get("Stmts", []))
        elif kind in ("WhileClause", "ForClause"):
            with shell.perhaps(shell.undecidable(f"the loop at {where}")):
                if loop := node.get("Loop"):
                    forget(loop.get("Name", loop), "loop")
                    expander.pass_over(loop)
                self._statements(excerpt, node.get("Cond", []) + node.get("Do", []))
        elif kind in ("TestClause", "ArithmCmd", "LetClause"):
            shell.needs_bash("this condition", where)
            expander.pass_over(node)
            if kind != "TestClause" and re.search(r"\+\+|--|[^=!<>]=[^=]|(<<|>>)=", spelling(excerpt, node)):
                forget(node, "arithmetic")

    def _decided(self, decide: Callable[[Expander, Syntax], T | None], excerpt: Excerpt, node: Syntax) -> T | None:
        """Decide a condition that runs no command. In a loop, a later round may decide otherwise."""
        shell, commands = self._shell, list[list[Syntax]]()
        if shell.unknown_cause:
            return None
        with shell.noting_changes() as changed:
            result = decide(Expander(shell, excerpt, commands.append, {}), node)
            if result is None or commands:
                changed.clear()  # the caller follows it again
                return None
        return result

    def _branch(self, name: str, excerpt: Excerpt, conditions: list[Syntax]) -> str:
        """Return the name of a branch that was not decided, with the unknown values that would decide it."""
        if not all(only_compares(excerpt, condition) for condition in conditions):
            return self._shell.undecidable(name)
        with self._shell.perhaps(name):  # this only looks at the variables
            return name + self._shell.unknowns_in(" ".join(spelling(excerpt, condition) for condition in conditions))

    def _if(self, excerpt: Excerpt, node: Syntax) -> None:
        while node:
            conditions = node.get("Cond", [])  # an `else` has none
            if len(conditions) > 1:
                break
            is_taken = self._decided(succeeds, excerpt, conditions[0]) if conditions else True
            if is_taken is None:
                break
            if is_taken:
                with self._shell.as_guard(excerpt.where(node["Pos"])):
                    self._statements(excerpt, node.get("Then", []))
                return
            node = node.get("Else", {})
        if node:
            with self._tested():
                self._statements(excerpt, node["Cond"])
            conditions, later = list(node["Cond"]), node
            while later := later.get("Else", {}):
                conditions += later.get("Cond", [])
            with self._shell.perhaps(self._branch(f"the branch at {excerpt.where(node['Pos'])}", excerpt, conditions)):
                self._statements(excerpt, node.get("Then", []))
                while node := node.get("Else", {}):
                    self._statements(excerpt, node.get("Cond", []) + node.get("Then", []))
            self._shell.has_failed = False

    def _pair(self, excerpt: Excerpt, node: Syntax) -> dict[str, tuple[Variable, str]]:
        """Follow `a | b`, `a && b` or `a || b`. Within a chain of `&&`, a command that is no test succeeds.

        Return the variables that are set only if one does, each as it was before, and with that condition.
        """
        shell, first, second = self._shell, node["X"], node["Y"]
        where = excerpt.where(node["Pos"])
        name = f"the condition at {where}"
        if node["Op"] in ("|", "|&"):
            failed = []
            for side in (first, second):
                with shell.subshell(), self._tested():
                    self._statement(excerpt, side)
                failed.append(shell.has_failed)
            shell.has_failed = any(failed) if "O" in shell.scope.options else failed[-1]
        elif (result := self._decided(succeeds, excerpt, first)) is not None:
            shell.has_failed = not result
            with shell.as_guard(where):
                self._statements(excerpt, [second] if result == (node["Op"] == "&&") else [])
        elif node["Op"] == "||" or is_a_test(excerpt, first, shell.scope.functions):
            with self._tested():
                self._statement(excerpt, first)
            with shell.perhaps(self._branch(name, excerpt, [first])):
                self._statement(excerpt, second)
            shell.has_failed = False
        elif not may_fail(excerpt, first):
            self._statements(excerpt, [first, second])
        else:
            in_doubt, branch = {}, shell.undecidable(name)
            with self._tested():
                if first["Cmd"]["Type"] == "BinaryCmd":
                    in_doubt = self._pair(excerpt, first["Cmd"])
                else:
                    self._statement(excerpt, first)
            exported_all = "a" in shell.scope.options
            with shell.noting_changes() as changed:
                try:
                    with suppress(Exited), self._tested():
                        self._statement(excerpt, second)
                except Returned:
                    shell.scope.may_have_returned = branch
                new = {name: changed.pop(name) for name in list(changed) if name not in ("PWD", "BASH_SOURCE")}
                before = {name: (shell.variable(name), branch) for name in new}
                changed.update(new)
            if exported_all != ("a" in shell.scope.options):
                raise refusal(f"whether the script exports all its variables depends on {branch}")
            return before | in_doubt
        return {}

    # Commands

    def _call(self, excerpt: Excerpt, statement: Syntax) -> None:
        shell, node = self._shell, statement["Cmd"]
        assignments = node.get("Assigns", [])
        words = self._expander(excerpt, {one["Name"]["Value"]: () for one in assignments}).words(node["Args"])
        if not words:
            self._hand_over(excerpt, statement, [], {})
            for assignment in assignments:
                assignment_of(self._expander(excerpt), assignment).make(shell)
            return
        prefix = self._prefix(excerpt, assignments)
        self._output = None
        name = words[0].text
        if name in shell.scope.functions or name in ("source", ".", "eval"):
            self._hand_over(excerpt, statement, [], {})
            with shell.for_one_command(prefix, words[0].where):
                outer = self._sourced_by
                self._sourced_by = outer or (_text_of(excerpt, statement) if name in ("source", ".") else None)
                try:
                    is_followed = self._follow_into(words)
                finally:
                    self._sourced_by = outer
            if not is_followed:
                self._hand_over(excerpt, statement, words, prefix)
            return
        output = known_output(shell, words)
        is_builtin = output is not None or follow_builtin(shell, words)
        self._hand_over(excerpt, statement, [] if is_builtin else words, prefix)
        self._output = None if "Redirs" in statement else output
        if name == "exec" and len(words) > 1 and not shell.unknown_cause:
            raise Replaced

    def _hand_over(self, excerpt: Excerpt, statement: Syntax, words: list[Word], prefix: Mapping[str, Value]) -> None:
        """Tell the caller of a program that runs, or with no words, of the files that the shell itself writes."""
        shell, scope = self._shell, self._shell.scope
        if not words and "Redirs" not in statement:
            return
        text = _text_of(excerpt, statement)
        call = Call(words, text, lambda: shell.environment(prefix), scope.folder, scope.has_moved, shell.unknown_cause)
        call.sourced_by = self._sourced_by
        if words:
            first = statement["Cmd"]["Args"][0]
            call.first_word = InCommand(excerpt, first["Pos"], first["End"])
        expander = self._expander(excerpt)
        for redirect in statement.get("Redirs", []):
            with shell.subshell():
                expander.pass_over(redirect.get("Hdoc", {}))
                target = expander.value(redirect.get("Word")).text
            is_file = not re.fullmatch(r"\d+|-", target) and not spelling(excerpt, redirect["Word"]).startswith(">(")
            if redirect["Op"] in _WRITING and is_file:
                call.written_files.append(target)
            if redirect["Op"] == "<" and excerpt.text.startswith(">", redirect["End"]):
                call.placeholder = f"{excerpt.where(redirect['Pos'])}: <{known_part(target)}> is a placeholder"
        self._run(call)

    def _prefix(self, excerpt: Excerpt, assignments: list[Syntax]) -> dict[str, Value]:
        """Return the variables that are set in front of a command. Each sees those before it."""
        shell, prefix = self._shell, dict[str, Value]()
        with shell.noting_changes() as changed:
            for node in assignments:
                assignment = assignment_of(self._expander(excerpt), node)
                assignment.make(shell)
                is_array = shell.variable(assignment.name).is_array
                odd = (
                    shell.unknown(f"{excerpt.where(node['Pos'])}: an array is set for one command") if is_array else ()
                )
                prefix[assignment.name] = odd or assignment.value[:1]
            for name in prefix:
                del changed[name]
        return prefix

    def _follow_into(self, words: list[Word]) -> bool:
        """Follow a function, `source` or `eval`. Tell whether all that it runs was seen."""
        shell, name, where = self._shell, words[0].text, words[0].where
        if shell.scope.functions.get(name) == []:
            raise NotFollowed(where, "a call of a function that may have been unset")
        if functions := shell.scope.functions.get(name):
            for function in functions:
                with shell.perhaps(functions[-1].unknown_cause), self._nested():
                    self._function(function, value_of(words[1:]), where)
            self._output = None
            return True
        if name == "source":
            shell.needs_bash("`source`", where)
        return self._eval(words[1:], where) if name == "eval" else self._source(words[1:], where)

    def _function(self, function: Function, arguments: Value, where: str) -> None:
        shell = self._shell
        source: Value = (Fragment(str(function.excerpt.file.path.absolute())),)
        if shell.container:
            source = shell.unknown(f"{where}: the container has its own path for this function's file")
        with shell.for_one_command({"@": arguments, "BASH_SOURCE": source}, where) as saved, shell.until_return():
            shell.locals.append(saved)
            try:
                self._statement(function.excerpt, function.body)
            finally:
                shell.locals.pop()

    def _source(self, words: list[Word], where: str) -> bool:
        shell = self._shell
        name = words[0].text if words else ""
        if _ACTIVATES_PYTHON.fullmatch(name):
            return False
        if not (path := self._file_named(name)):
            shell.overwrite(f"{where} takes variables from {known_part(name, '?')}, which is not at hand")
            return False
        shell.file_context.check_not_written(name, where)
        if is_saved_for_windows(path):
            raise refusal(f"{where}: bash misreads {path.name}, which was saved for Windows", f"run `dos2unix {path}`")
        given = {"BASH_SOURCE": (Fragment(name),)} | ({"@": value_of(words[1:])} if words[1:] else {})
        with shell.for_one_command(given, where), shell.until_return():
            try:
                self.read(shell.file_context.file(path).excerpt())
            except NotFollowed as error:
                shell.overwrite(f"{where} takes variables from {name}, and at {error.reason}")
                return False
            if words[1:] and shell.variable("@") != Variable(given["@"], is_exported=True, era=shell.scope.era):
                raise NotFollowed(where, "a file that changes the arguments of its `source`")
        self._output = None
        return True

    def _file_named(self, name: str) -> Path | None:
        """Return the file that `source` reads, if it is at hand. A container's may be mounted from outside."""
        shell = self._shell
        path = shell.scope.folder / name if shell.scope.folder else Path(name)
        if is_unknown(name) or not path.is_absolute():
            return None
        if shell.container:  # whose PATH, which bash searches for a bare name, is not known
            mounted = shell.container.file_at(PurePosixPath(path)) if "/" in name else None
            return mounted if isinstance(mounted, Path) else None
        return path if os.path.isfile(path) else None

    def _eval(self, words: list[Word], where: str) -> bool:
        text = " ".join(texts(words))
        if known_part(text).strip() and (place := words[0].used_at):
            self.read(place.inside(text))
        if is_unknown(text):  # as in eval "$(conda shell.bash hook)"
            self._shell.overwrite(f"`eval` at {where} may set any variable")
        return not is_unknown(text)
