"""Decide the conditions of a script that only compare known values. A decision is None if it cannot be made."""

import fnmatch
import glob
import operator
import re
from collections.abc import Callable, Container

from tqconf.recipes.launch_files.context import is_unknown
from tqconf.recipes.launch_files.places import Excerpt, texts
from tqconf.recipes.launch_files.shell_syntax import Syntax, spelling
from tqconf.recipes.launch_files.shell_words import NUMBER, Expander

_TESTS = ("[", "test", "false", "command", "which", "type", "hash", "grep", "pgrep")
_TAKEN_TO_SUCCEED = ("cd", "pushd", "echo", "printf", "set", "unset", "mkdir", "conda", "true", ":")
_OF_NUMBERS: dict[str, Callable[[int, int], bool]] = {
    "-eq": operator.eq,
    "-ne": operator.ne,
    "-lt": operator.lt,
    "-le": operator.le,
    "-gt": operator.gt,
    "-ge": operator.ge,
}
_IN_ARITHMETIC = {"==": "-eq", "!=": "-ne", "<": "-lt", "<=": "-le", ">": "-gt", ">=": "-ge"}
_ASKS_THE_MACHINE = re.compile(r"\$[(#?]|`|=~|(?<!\S)-[a-mo-yA-Z](?!\S)|\$\{[#!]|\$\{\w+[^\w:=+}-]")
_NOT_AS_IN_FNMATCH = re.compile(r"[\\~]|\[[\^:]|\[[^\]]*$")


def succeeds(expander: Expander, statement: Syntax) -> bool | None:
    """Tell whether a statement that consists of `[ ]`, `[[ ]]`, `(( ))`, `test`, `true` and `false` succeeds."""
    node = {} if "Redirs" in statement or statement.get("Background") else statement.get("Cmd", {})
    result = None
    if node.get("Type") == "BinaryCmd" and node["Op"] in ("&&", "||"):
        result = _joined(succeeds, expander, node)
    elif node.get("Type") == "TestClause":
        expander.shell.needs_bash("`[[`", expander.where(node))
        result = _holds(expander, node["X"])
    elif node.get("Type") == "ArithmCmd":
        expander.shell.needs_bash("`((`", expander.where(node))
        result = _compared(expander, node.get("X", {}))
    elif node.get("Type") == "CallExpr" and "Assigns" not in node:
        match texts(expander.words(node["Args"][:1])):
            case ["true" | "false" as name]:
                result = name == "true"
            case ["["]:
                *operands, last = ["", *texts(expander.words(node["Args"][1:]))]
                if "==" in operands:
                    expander.shell.needs_bash("`==`", expander.where(node))
                result = _test(operands[1:]) if last == "]" else None
            case ["test"]:
                result = _test(texts(expander.words(node["Args"][1:])))
    return _negated(result) if statement.get("Negated") else result


def chosen_statements(expander: Expander, case: Syntax) -> list[Syntax] | None:
    """Return the statements that a `case` runs."""
    for item in case.get("Items", []):
        for pattern in item["Patterns"]:
            is_match = _matches(expander, case["Word"], pattern)
            if is_match is None or item.get("Op", ";;") != ";;":
                return None
            if is_match:
                return list(item.get("Stmts", []))
    return []


def only_compares(excerpt: Excerpt, node: Syntax) -> bool:
    """Tell whether a condition, or the word of a `case`, is likely to be decided once its variables are known."""
    command = node.get("Cmd", {})
    if command.get("Type") == "BinaryCmd":
        return command["Op"] in ("&&", "||") and all(only_compares(excerpt, command[side]) for side in "XY")
    text = spelling(excerpt, command or node)
    return bool(not command or re.match(r"""\[|test |"?\$""", text)) and not _ASKS_THE_MACHINE.search(text)


def may_fail(excerpt: Excerpt, statement: Syntax) -> bool:
    """Tell whether a statement is anything but one of those that are taken to succeed."""
    node = statement.get("Cmd", {})
    if node.get("Type") == "BinaryCmd":
        return node["Op"] != "&&" or may_fail(excerpt, node["Y"]) or may_fail(excerpt, node["X"])
    if node.get("Type") == "CallExpr" and "Args" in node:
        return spelling(excerpt, node["Args"][0]) not in _TAKEN_TO_SUCCEED
    if node.get("Type") == "CallExpr":  # an assignment fails if a command in it does
        return re.search(r"\$\(|`", spelling(excerpt, node)) is not None
    return node.get("Type") not in ("DeclClause", None)


def is_a_test(excerpt: Excerpt, statement: Syntax, functions: Container[str]) -> bool:
    """Tell whether a statement is there for its result, so that it is as likely to fail as to succeed."""
    node = statement.get("Cmd", {})
    if statement.get("Negated") or node.get("Type") in ("TestClause", "ArithmCmd"):
        return True
    if node.get("Type") == "BinaryCmd":
        return is_a_test(excerpt, node["Y"], functions) or (
            node["Op"] == "&&" and is_a_test(excerpt, node["X"], functions)
        )
    if node.get("Type") in ("Block", "Subshell"):
        return any(is_a_test(excerpt, last, functions) for last in node.get("Stmts", [])[-1:])
    if node.get("Type") != "CallExpr" or "Args" not in node:
        return False
    name = spelling(excerpt, node["Args"][0])
    return name in _TESTS or name in functions or name.lstrip('"').startswith("$")


def _negated(result: bool | None) -> bool | None:
    return None if result is None else not result


def _joined(decide: Callable[[Expander, Syntax], bool | None], expander: Expander, node: Syntax) -> bool | None:
    left = decide(expander, node["X"])
    goes_on = left if node["Op"] == "&&" else _negated(left)
    return decide(expander, node["Y"]) if goes_on else left


def _test(words: list[str]) -> bool | None:
    """Decide the arguments of `test`."""
    match words:
        case _ if any(map(is_unknown, words)):
            return None
        case [text] | ["-n", text]:
            return text != ""
        case ["-z", text]:
            return text == ""
        case [left, "=" | "==", right]:
            return left == right
        case [left, "!=", right]:
            return left != right
        case [left, relation, right] if relation in _OF_NUMBERS and NUMBER.fullmatch(left) and NUMBER.fullmatch(right):
            return _OF_NUMBERS[relation](int(left), int(right))
        case ["!", *rest]:
            return _negated(_test(rest))
    return None


def _compared(expander: Expander, node: Syntax) -> bool | None:
    """Decide what stands in `(( ))`, if it is one plain number, or compares two."""
    if node.get("Type") == "Word":
        number = expander.number(node)
        return None if number is None else number != 0
    if node.get("Op") in _IN_ARITHMETIC and node["X"]["Type"] == node["Y"]["Type"] == "Word":
        return _test([str(expander.number(node["X"])), _IN_ARITHMETIC[node["Op"]], str(expander.number(node["Y"]))])
    return None


def _holds(expander: Expander, node: Syntax) -> bool | None:
    """Decide what stands in `[[ ]]`."""
    match node["Type"], node.get("Op"):
        case "Word", _:
            return _test([expander.value(node).text])
        case "ParenTest", _:
            return _holds(expander, node["X"])
        case "UnaryTest", "!":  # shfmt negates all of `! a && b`, and bash only the first
            return None if node["X"].get("Op") in ("&&", "||") else _negated(_holds(expander, node["X"]))
        case "BinaryTest", "&&" | "||":
            # shfmt gives the two one precedence, and bash does not.
            is_mixed = {node["Op"], node["Y"].get("Op")} == {"&&", "||"}
            return None if is_mixed else _joined(_holds, expander, node)
        case _ if node["X"]["Type"] != "Word":
            return None
        case "UnaryTest", relation:
            return _test([str(relation), expander.value(node["X"]).text])
        case "BinaryTest", "=" | "==":
            return _matches(expander, node["X"], node["Y"])
        case "BinaryTest", "!=":
            return _negated(_matches(expander, node["X"], node["Y"]))
        case "BinaryTest", relation:
            return _test([expander.value(node["X"]).text, str(relation), expander.value(node["Y"]).text])
    return None


def _matches(expander: Expander, word: Syntax, pattern: Syntax) -> bool | None:
    text, wildcards = expander.value(word).text, ""
    for part in pattern["Parts"]:
        piece = part["Value"] if part["Type"] == "Lit" else expander.value(pattern | {"Parts": [part]}).text
        if part["Type"] in ("SglQuoted", "DblQuoted"):
            piece = glob.escape(piece)
        elif _NOT_AS_IN_FNMATCH.search(piece):
            return None
        wildcards += piece
    return None if is_unknown(text + wildcards) else fnmatch.fnmatchcase(text, wildcards)
