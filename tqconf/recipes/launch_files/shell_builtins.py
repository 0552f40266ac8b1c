"""Follow the assignments and built-in commands that change a shell's own state."""

import os
import re
from dataclasses import dataclass, replace

from tqconf.recipes.launch_files.context import NotFollowed, is_unknown, refusal
from tqconf.recipes.launch_files.places import Word, texts
from tqconf.recipes.launch_files.shell_state import Exited, Fragment, Returned, Shell, Value, Variable, value_of
from tqconf.recipes.launch_files.shell_syntax import Syntax
from tqconf.recipes.launch_files.shell_words import Expander

_SETTING_THEIR_ARGUMENTS = ("read", "mapfile", "readarray", "getopts")
_DECLARING = "export|declare|typeset|readonly|local|let"  # these are only followed when written plainly
_NOT_FOLLOWED = re.compile(
    rf"((builtin|command) )?({_DECLARING})(?= )|(builtin|command) (set|unset|shift|source|\.|eval|cd|read|exit)(?= )"
    r"|shopt -s .*(nocasematch|expand_aliases|lastpipe|localvar_inherit)"
)


@dataclass(frozen=True)
class Assignment:
    name: str
    value: Value
    after: Value = ()  # the items that an array keeps
    is_array: bool = False

    def make(self, shell: Shell) -> None:
        shell.assign(self.name, self.value, after=self.after, is_array=self.is_array)


def assignment_of(expander: Expander, node: Syntax) -> Assignment:
    shell, name = expander.shell, node["Name"]["Value"]
    items = node.get("Array", {}).get("Elems", [])
    if node.get("Append") or "Array" in node:
        shell.needs_bash("this assignment", expander.where(node))
    if "Index" in node or any("Index" in item for item in items):
        expander.pass_over(node)
        reason = f"{expander.where(node)}: the suite does not follow the items of ${name} one by one"
        return Assignment(name, shell.unknown(reason))
    if "Array" in node:
        value = value_of(expander.words([item["Value"] for item in items]))
        if not node.get("Append"):
            return Assignment(name, value, is_array=True)
        is_supplied = name in shell.file_context.supplied  # only then is it worth going through the items
        kept = shell.lookup(name, as_array=True) if is_supplied else shell.value_in_file(name)
        return Assignment(name, value, kept or (), is_array=True)
    new = expander.value(node.get("Value"))
    if node.get("Append") and (before := shell.lookup(name)):
        new = Fragment(before[0].text + new.text, written=(before[0].written + new.written)[-50:])
    return Assignment(name, (new, *(shell.variable(name).value or ())[1:]))


def declare(expander: Expander, node: Syntax) -> None:
    """Follow `export`, `local`, `declare` and the like."""
    shell, variant, where = expander.shell, node["Variant"]["Value"], expander.where(node)
    if variant in ("declare", "typeset"):
        shell.needs_bash(f"`{variant}`", where)
    options: list[str] = []
    settings: list[tuple[str, Assignment | None]] = []  # all are expanded before the first is set
    for argument in node.get("Args", []):
        if "Name" in argument:
            setting = None if argument.get("Naked") else assignment_of(expander, argument)
            if setting and (unknown_cause := expander.doubt_about_braces(argument.get("Value"))):
                setting = Assignment(setting.name, (Fragment(unknown_cause),))
            settings.append((argument["Name"]["Value"], setting))
            if argument.get("Append") and (len(settings) > 1 or (shell.locals and variant != "export")):
                options.append("+=")  # it appends to what this very command has made
            continue
        for word in expander.words([argument["Value"]]):
            name, equals, text = word.text.partition("=")
            if name.isidentifier():
                settings.append((name, Assignment(name, (Fragment(text),)) if equals else None))
            elif is_unknown(name):
                shell.overwrite(f"{word.where} may set any variable")
            elif word.text != "--":
                options.append(word.text)
    plain = r"-n" if variant == "export" else r"-[agrx]+|\+x"
    odd = [option for option in options if not re.fullmatch(plain, option)]
    if odd in (["-p"], ["-F"]) and variant != "export":
        return  # it only prints
    if odd == ["-A"]:  # whose items are never worked out
        settings = [(name, Assignment(name, shell.unknown(f"{where}: ${name} is a table"))) for name, _ in settings]
    elif odd:
        raise NotFollowed(where, f"`{variant} {' '.join(odd)}`")
    if variant == "local" and not shell.locals:
        raise refusal(f"{where}: `local` fails outside a function", "take the word out")
    letters = "".join(option for option in options if option.startswith("-"))
    if "a" in shell.scope.options and ("n" in letters or "+x" in options) and any(one for _, one in settings):
        raise NotFollowed(where, f"`{variant} {' '.join(options)}` after `set -a`")
    if "g" in letters and any(name in frame for frame in shell.locals for name, _ in settings):
        raise NotFollowed(where, f"`{variant} -g` of a local variable")
    for name, setting in settings:
        if shell.locals and variant not in ("export", "readonly") and "g" not in letters:
            _make_local(shell, name, where, has_value=setting is not None)
        if setting:
            setting.make(shell)
        if "n" in letters or "+x" in options:
            shell.set_attributes(name, is_exported=False)
        elif variant == "export" or "x" in letters:
            shell.set_attributes(name, is_exported=True)
        if "a" in letters:
            shell.set_attributes(name, is_array=True)
        if variant == "readonly" or "r" in letters:
            shell.set_attributes(name, is_readonly=True)


def _make_local(shell: Shell, name: str, where: str, *, has_value: bool) -> None:
    frame, outer = shell.locals[-1], shell.variable(name)
    if name in frame:
        return
    if shell.unknown_cause:  # if this line does not run, the function changes the outer variable
        shell.assign(name, None)
        outer = shell.variable(name)
    frame[name] = replace(outer)  # a copy counts as a change of a variable that is set in front of the function
    if not outer.is_readonly:
        shell.scope.variables[name] = Variable(None, outer.is_exported, era=shell.scope.era)
    if outer.is_exported and not has_value:  # the script sees no value, and a program sees the outer one
        shell.assign(name, shell.unknown(f"{where}: a local ${name} hides an exported one"))


def follow_builtin(shell: Shell, words: list[Word]) -> bool:
    """Follow a command that changes the shell's state, and tell whether this was one."""
    name, *arguments = texts(words)
    where = words[0].where
    operands = [argument for argument in arguments if not argument.startswith("-")]
    if found := _NOT_FOLLOWED.match(" ".join([name, *arguments[:8], ""])):
        raise NotFollowed(where, f"`{found[0]}` as it is written here")
    shell.has_failed = name == "return" and bool(re.fullmatch(r"[1-9]\d?", "".join(arguments)))
    if name in ("exit", "return") and not shell.unknown_cause:
        raise Exited if name == "exit" else Returned
    if name == "return":
        shell.scope.may_have_returned = shell.unknown_cause
    elif name in ("cd", "pushd", "popd"):
        shell.change_folder(operands[0] if operands and name != "popd" else None, where)
    elif name == "set":
        _set(shell, words[1:])
    elif name == "shift":
        _shift(shell, arguments, where)
    elif name == "unset":
        _unset(shell, arguments, where)
    elif name in _SETTING_THEIR_ARGUMENTS or (name == "printf" and "-v" in arguments):
        for variable in filter(str.isidentifier, [*operands, "REPLY", "OPTARG", "MAPFILE"]):
            shell.assign(variable, shell.unknown(f"${variable} is set by `{name}` at {where}"))
    else:
        return name in ("exit", "shopt")
    return True


def _shift(shell: Shell, arguments: list[str], where: str) -> None:
    given = shell.variable("@").value or ()
    count = int(arguments[0]) if arguments and re.fullmatch(r"[0-9]{1,5}", arguments[0]) else int(not arguments)
    shell.has_failed = count > len(given) and not any(is_unknown(item.text) for item in given)
    if given and (arguments or shell.unknown_cause or is_unknown(given[0].text)):
        shell.assign("@", shell.unknown(f"{where} shifts $@"))
    elif given:
        shell.assign("@", (), after=given[1:])


def _unset(shell: Shell, arguments: list[str], where: str) -> None:
    for operand in [argument for argument in arguments if not argument.startswith("-")]:
        name, is_item, _ = operand.partition("[")
        if name in shell.scope.functions and "-f" in arguments:
            shell.scope.functions[name] = []  # which matters only if it is called again
        elif name in shell.scope.functions and "-v" not in arguments:
            raise NotFollowed(where, "`unset` of a function")
        if is_unknown(name):
            shell.overwrite(f"{where} may unset any variable")
        elif any(name in frame for frame in shell.locals):  # which may bring an outer one back
            raise NotFollowed(where, "`unset` of a local variable")
        elif "-f" not in arguments:
            shell.assign(name, shell.unknown(f"{where} unsets an item of ${name}") if is_item else None)


def _set(shell: Shell, words: list[Word]) -> None:
    count = 0
    while count < len(words) and re.fullmatch(r"[-+]\w+", words[count].text):
        count += 2 if words[count].text.endswith("o") else 1
    shell.set_options(texts(words[:count]))
    if rest := words[count:]:
        shell.assign("@", value_of(rest[1:] if rest[0].text == "--" else rest))


def known_output(shell: Shell, words: list[Word]) -> str | None:
    """Return what a command prints, if it is one of those by which a script finds its own folder."""
    name, *arguments = texts(words)
    operands = [argument for argument in arguments if not argument.startswith("-")]
    if name == "pwd":
        return (shell.variable("PWD").value or [Fragment("")])[0].text
    if len(operands) != 1 or is_unknown(operands[0]):
        return None
    if name == "dirname":
        return os.path.dirname(operands[0].rstrip("/")) or ("/" if operands[0].startswith("/") else ".")
    is_plain = set(arguments) - {*operands, "--"} in ([{"-f"}] if name == "readlink" else [set()])
    if name in ("realpath", "readlink") and is_plain and shell.scope.folder and shell.sees_files:
        return os.path.realpath(shell.scope.folder / operands[0])
    return None
