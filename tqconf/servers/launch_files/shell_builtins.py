"""Follow the assignments and built-in commands that change a shell's own state."""

import os
import re

from tqconf.servers.launch_files.places import Word, texts
from tqconf.servers.launch_files.reading import is_unknown, refusal
from tqconf.servers.launch_files.shell_state import Exited, Fragment, Returned, Shell, Value, value_of
from tqconf.servers.launch_files.shell_syntax import Syntax
from tqconf.servers.launch_files.shell_words import Expander

_SETTING_THEIR_ARGUMENTS = ("read", "mapfile", "readarray", "getopts")
_NOT_FOLLOWED = re.compile(
    r"(builtin|command) (export|declare|local|set|unset|shift|source|eval)\b|shopt -s .*(nocasematch|expand_aliases)"
)


def assigned(expander: Expander, node: Syntax) -> Value:
    """Return the value that an assignment gives its variable."""
    shell, name = expander.shell, node["Name"]["Value"]
    before = (shell.lookup(name) or ()) if node.get("Append") else ()
    items = node.get("Array", {}).get("Elems", [])
    if "Index" in node or any("Index" in item for item in items):
        return shell.unknown(f"{expander.where(node)}: the suite does not follow the items of ${name} one by one")
    if "Array" in node:
        return before + value_of(expander.words([item["Value"] for item in items]))
    new = expander.value(node.get("Value"))
    if before:
        return Fragment(before[0].text + new.text, written=(before[0].written + new.written)[-50:]), *before[1:]
    return new, *(shell.scope.values.get(name) or ())[1:]


def declare(expander: Expander, node: Syntax) -> None:
    """Follow `export`, `local`, `declare` and the like."""
    shell, variant = expander.shell, node["Variant"]["Value"]
    options = ""
    settings: list[tuple[str, Value | None]] = []  # all are expanded before the first is set
    for argument in node.get("Args", []):
        if "Name" in argument:
            settings.append(
                (argument["Name"]["Value"], None if argument.get("Naked") else assigned(expander, argument))
            )
            continue
        for word in expander.words([argument["Value"]]):
            name, equals, text = word.text.partition("=")
            if name.isidentifier():
                settings.append((name, (Fragment(text),) if equals else None))
            elif is_unknown(name):
                shell.overwrite(f"{word.where} may set any variable")
            else:
                options += name
    for name, value in settings:
        if shell.locals and variant not in ("export", "readonly") and "g" not in options:
            shell.locals[-1].setdefault(name, shell.lookup(name))
            shell.assign(name, value)
        elif value is not None:
            shell.assign(name, value)
        elif shell.doubt and shell.scope.values.get(name):  # it may or may not be exported from here on
            shell.assign(name, shell.scope.values[name])
        if variant != "export" and set(options) & set("nilu"):  # these change what is assigned later
            shell.overwrite(f"{expander.where(node)}: the suite does not follow `{variant} {options}`")
        if "n" in options or "+x" in options:
            shell.scope.exported.discard(name)
        elif variant == "export" or "x" in options:
            shell.scope.exported.add(name)


def follow_builtin(shell: Shell, words: list[Word]) -> bool:
    """Follow a command that changes the shell's state, and tell whether this was one."""
    name, *arguments = texts(words)
    where = words[0].where
    operands = [argument for argument in arguments if not argument.startswith("-")]
    if found := _NOT_FOLLOWED.match(" ".join(texts(words))):
        raise refusal(f"{where}: the suite does not follow `{found[0]}`")
    if name in ("exit", "return") and not shell.doubt:
        raise Exited if name == "exit" else Returned
    if name == "return":
        shell.scope.may_have_returned = shell.doubt
    elif name in ("cd", "pushd", "popd"):
        shell.change_folder(operands[0] if operands else None, where)
    elif name == "set":
        _set_options(shell, words[1:])
    elif name == "shift":
        if given := shell.scope.values.get("@"):
            is_plain = not arguments and not any(is_unknown(item.text) for item in given)
            shell.assign("@", given[1:] if is_plain else shell.unknown(f"{where} shifts $@"))
    elif name == "unset":
        for operand in operands:
            variable, is_item, _ = operand.partition("[")
            shell.assign(variable, shell.unknown(f"{where} unsets an item of ${variable}") if is_item else None)
    elif name in _SETTING_THEIR_ARGUMENTS or (name == "printf" and "-v" in arguments):
        for variable in filter(str.isidentifier, [*operands, "REPLY", "OPTARG"]):
            shell.assign(variable, shell.unknown(f"${variable} is set by `{name}` at {where}"))
    else:
        return name == "exit"
    return True


def _set_options(shell: Shell, words: list[Word]) -> None:
    for number, word in enumerate(words):
        before = words[number - 1].text if number else ""
        if re.fullmatch(r"[-+]\w*o", before):
            if word.text == "allexport":
                shell.scope.exports_all = before.startswith("-")
        elif not re.fullmatch(r"[-+]\w+", word.text):
            shell.assign("@", value_of(words[number + 1 :] if word.text == "--" else words[number:]))
            return
        elif "a" in word.text:
            shell.scope.exports_all = word.text.startswith("-")


def known_output(shell: Shell, words: list[Word]) -> str | None:
    """Return what a command prints, if it is one of those by which a script finds its own folder."""
    name, *arguments = texts(words)
    operands = [argument for argument in arguments if not argument.startswith("-")]
    if name == "pwd":
        return (shell.scope.values["PWD"] or [Fragment("")])[0].text
    if len(operands) != 1 or is_unknown(operands[0]):
        return None
    if name == "dirname":
        return os.path.dirname(operands[0].rstrip("/")) or "."
    if name in ("realpath", "readlink") and shell.scope.folder:
        return os.path.realpath(shell.scope.folder / operands[0])
    return None
