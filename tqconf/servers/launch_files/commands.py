"""Find the servers among a script's commands, and in containers."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath

from tqconf.core.errors import BadInput
from tqconf.core.user_files import MOST_NESTING, check_entries
from tqconf.servers.containers import engine_position, starts_container
from tqconf.servers.engines import all_engines
from tqconf.servers.launch_files.docker_run import read_docker_run
from tqconf.servers.launch_files.places import Excerpt, Word, assignment, texts
from tqconf.servers.launch_files.reading import GIVE_THE_LOG, Container, FoundServer, Reading, is_unknown, known_part
from tqconf.servers.launch_files.shell_script import Call, calls_in
from tqconf.servers.launch_files.shell_state import Shell

_SHELLS = ("sh", "bash", "dash", "ash", "zsh")
_TRANSPARENT = ("exec", "nohup", "env", "time", "setsid")  # they change nothing about the server
_HARMLESS = re.compile(  # they neither start a server nor change its build, whatever they name
    r"echo|printf|:|true|false|\[|test|trap|wait|sleep|date|clear|ulimit|umask|(p|e|f)?grep|p?kill(all)?|pidof|ps|lsof"
    r"|fuser|which|type|hash|whereis|ls|stat|file|ldd|head|tail|tee|cat|wc|cut|tr|sort|awk|jq|find|mkdir|touch|chmod"
    r"|chown|rm|basename|dirname|hostname|nproc|logger|curl|wget|nvidia-smi|systemctl|journalctl|alias|disown|exec"
    r"|break|continue"
)
_SETUP = re.compile(r"cp|mv|ln|sed|install|tar|unzip|patch|git|c?make|ninja|pip\d?|apt(-get)?|hf|huggingface-cli")
_LIKE_A_PROGRAM = re.compile(r"\.(sh|py)$|(^|/)s?bin/|^(python[\d.]*|vllm|serve|env|exec)$")
_OTHER_PROGRAM = re.compile(r"llama-(cli|bench|perplexity|quantize|imatrix)|(sglang|lmdeploy|aphrodite|trtllm)\b.*")
_REWRITING = ("ssh", "xargs", "parallel")  # they split the command's words again, or add more
_RUNS_A_SERVICE = re.compile(r"(sudo )?(docker|podman)[ -]compose (\S+ ){0,12}?(run|up)( |$)")
_GIVE_THE_COMPOSE_FILE = "give that file with the server's command in it, or the server's log"
_ELSEWHERE = ("docker", "podman", "nerdctl", "kubectl", "oc", "apptainer", "singularity", "enroot")
_SETTING = re.compile(r"(?:--env=)?(\w+)=(.*)", re.DOTALL)
_ONLY_PRINTS = ("--help", "-h", "--version", "--list-devices")


def _name(word: Word) -> str:
    return PurePath(known_part(word.text)).name


def servers_in_script(
    reading: Reading,
    excerpt: Excerpt,
    inherited: Mapping[str, str],
    folder: Path | None,
    arguments: Sequence[Word] | None = None,
    unseen_variables: str | None = None,
    depth: int = 0,
) -> list[FoundServer]:
    check_entries(depth, "the script", "levels of functions and scripts", MOST_NESTING)
    found: list[FoundServer] = []
    setup: list[str] = []
    touched: list[str] = []
    shell = Shell(reading, inherited, folder, arguments)
    if unseen_variables:
        shell.overwrite(unseen_variables)
    may_have_left: str | None = None  # the branch in which another server takes the shell's place
    for call in calls_in(shell, excerpt):
        servers = list(_servers_in_call(reading, call, inherited, depth))
        for server in servers:
            if doubt := call.uncertain or may_have_left:
                server.refusal = f"{server.where}: whether this server starts depends on {doubt}: {GIVE_THE_LOG}"
            elif call.placeholder:
                server.refusal = f"{call.placeholder}: write its value in its place"
            server.notes = call.notes + server.notes
            server.slips = call.slips + server.slips
            if not server.container:
                server.setup = setup + server.setup
            server.touched = touched + server.touched
        if servers and call.words[0].text == "exec":
            may_have_left = may_have_left or call.uncertain
        found += servers
        check_entries(len(found), "the file", "servers", 200)
        touched += call.redirected
        if not servers and not _HARMLESS.fullmatch(name := _name(call.words[0])):
            setup.append(f"{name or '?'} ({call.words[0].where})")
            touched += texts(call.words)
        elif _name(call.words[0]) in ("tee", "curl", "wget"):
            touched += texts(call.words)
    return found


def _unwrapped(call: Call, inherited: Mapping[str, str]) -> tuple[list[Word], dict[str, str], dict[str, str]]:
    """Return the command without `exec`, `env` and the like, the variables that the script gives it, and all it has."""
    words, variables, others = list(call.words), dict(call.variables), dict(inherited)
    while len(words) > 1:
        name, rest = _name(words[0]), words[1:]
        if name == "sudo":
            if rest[0].text in ("-E", "--preserve-env"):
                rest.pop(0)
            else:
                variables, others = {}, {}
            if not (rest and (starts_container(texts(rest)) or _name(rest[0]) == "env")):
                break
        elif name == "env":
            while len(rest) > 1 and rest[0].text in ("-i", "--ignore-environment", "-u", "--unset"):
                if rest.pop(0).text in ("-u", "--unset"):
                    variables.pop(rest[0].text, None)
                    others.pop(rest.pop(0).text, None)
                else:
                    variables, others = {}, {}
        elif name not in _TRANSPARENT:
            break
        if rest and rest[0].text.startswith("-"):
            break
        words = rest
        while name == "env" and words and (setting := _SETTING.fullmatch(words[0].text)):
            variables[setting[1]] = setting[2]
            words.pop(0)
    return words, variables, others | variables


def _servers_in_call(reading: Reading, call: Call, inherited: Mapping[str, str], depth: int) -> Iterator[FoundServer]:
    words, variables, outside = _unwrapped(call, inherited)
    if not words or _HARMLESS.fullmatch(_name(words[0])) or _SETUP.fullmatch(_name(words[0])):
        return
    for server in _servers_in_words(reading, replace(call, words=words, variables=variables), outside, depth):
        if _name(words[0]) in _REWRITING:
            reason = f"{words[0].where}: `{_name(words[0])}` may change the server's words and variables"
            server.refusal = server.refusal or f"{reason}: {GIVE_THE_LOG}"
        server.variables = variables | server.variables
        if server.container:
            server.container.run = _sudo_in(call.words) + server.container.run
        yield server


def _sudo_in(words: list[Word]) -> list[str]:
    """Return the `sudo` that a command runs its container engine with, and its options. Empty if there is none."""
    position = engine_position([known_part(word.text) for word in words])
    for index, word in enumerate(words[:position]):
        if _name(word) == "sudo":
            return texts(words[index:position]) if position else [word.text]
    return []


def _servers_in_words(reading: Reading, call: Call, outside: Mapping[str, str], depth: int) -> Iterator[FoundServer]:
    words = call.words
    if _RUNS_A_SERVICE.match(" ".join([_name(words[0]), *texts(words[1:])])):
        reason = f"{words[0].where}: the entry point and the variables of this service are in a compose file"
        is_sure = bool(_names_a_cache(texts(words)) or _program_length(texts(words)))
        yield FoundServer([], [], words[0].where, is_sure=is_sure, refusal=f"{reason}: {_GIVE_THE_COMPOSE_FILE}")
        return
    for index, word in enumerate(words):
        after = texts(words[index + 1 : index + 3])
        if starts_container([known_part(word.text)]) and (after[:1] == ["run"] or after == ["container", "run"]):
            end = index + after.index("run") + 2
            yield from _servers_in_docker_run(reading, call.folder, words[index:end], words[end:], outside, depth)
            return
    if script := _script_of_shell(words):
        text, arguments = script
        folder = call.folder if _name(words[0]) in (*_SHELLS, "screen", "tmux") else None
        for server in servers_in_script(reading, text, outside, folder, arguments, call.unseen_variables, depth + 1):
            if folder is None and call.folder:
                server.notes.append(f"{words[0].where}: the server runs through `{_name(words[0])}`")
            yield server
    elif plain := _server_of(words):
        settings = map(_SETTING.fullmatch, plain.program)  # as in `sudo A=1 vllm serve` or `apptainer run --env A=1`
        plain.variables = {setting[1]: setting[2] for setting in settings if setting}
        if tool := next((word for word in plain.program if PurePath(word).name in _ELSEWHERE), None):
            plain.notes.append(f"{plain.where}: `{tool}` runs it in a container, whose build and variables are unknown")
        plain.folder = call.folder
        plain.unseen_variables = call.unseen_variables
        if first := call.first_word:
            plain.add_variable = lambda text, name, value: first.preceded_by(text, assignment(name, value))
        yield plain
    elif is_unknown(words[0].text) and not _name(words[0]):
        reason = str(reading.why_unknown(words[0].text))
        yield FoundServer([], [], words[0].where, is_sure=False, refusal=f"{reason}: {GIVE_THE_LOG}")
    elif hidden := next((word for word in words if _program_length(word.text.split()) and " -" in word.text), None):
        reason = f"{hidden.where}: the server's command is a string that `{_name(words[0])}` runs"
        yield FoundServer([], [], hidden.where, refusal=f"{reason}: {GIVE_THE_LOG}")


def _servers_in_docker_run(
    reading: Reading, folder: Path | None, run: list[Word], rest: list[Word], outside: Mapping[str, str], depth: int
) -> list[FoundServer]:
    try:
        container = read_docker_run(reading, run, rest, outside, folder)
    except BadInput as error:
        is_sure = bool(_names_a_cache(texts(rest)) or _program_length(texts(rest)))
        return [FoundServer([], [], run[0].where, is_sure=is_sure, refusal=str(error))]
    return servers_in_container(reading, container, depth)


def _script_of_shell(words: list[Word]) -> tuple[Excerpt, list[Word]] | None:
    """Return the script of a `sh -c`, and its arguments."""
    start = next((index for index, word in enumerate(words) if _name(word) in _SHELLS), len(words))
    options = ""
    for index, word in enumerate(words[start + 1 :], start + 1):
        if re.fullmatch(r"[-+]\w+|--[\w-]*", word.text) or re.fullmatch(r"[-+]\w*o", words[index - 1].text):
            options += word.text if re.fullmatch(r"-\w+", word.text) else ""
        elif "c" in options and (place := word.place or word.used_at):
            return place.inside(word.text), words[index + 1 :]
        else:
            break
    return None


def _program_length(words: Sequence[str]) -> int:
    """Return how many words come before the model and the flags, if they name a known server. Otherwise 0."""
    for index, word in enumerate(words):
        if any(engine.is_program(known_part(word)) for engine in all_engines()):
            launch = [known_part(one) for one in words[max(index - 2, 0) : index + 1]]
            if any(engine.is_named_by(launch) for engine in all_engines()):
                return index + 1
    return 0


def _names_a_cache(words: Sequence[str]) -> bool:
    names = {known_part(word).partition("=")[0].replace("_", "-") for word in words}
    return any(engine.aliases.get(name, name) in engine.cache_flags for engine in all_engines() for name in names)


def _server_of(words: list[Word]) -> FoundServer | None:
    """Return the server that a plain command starts, if it seems to start one."""
    spelt = texts(words)
    runs_module = re.search("python", spelt[0], re.IGNORECASE) and spelt[1:2] == ["-m"] and len(spelt) > 2
    if _OTHER_PROGRAM.fullmatch(_name(words[2 if runs_module else 0])):
        return None
    if any(word in _ONLY_PRINTS for word in spelt) or "bench" in spelt[:3]:
        return None
    if length := _program_length(spelt):
        second = _name(words[1]) if length > 2 else ""
        if second != "exec" and (_SETUP.fullmatch(second) or _HARMLESS.fullmatch(second)):
            return None  # as in `sudo pkill llama-server`
        if length == len(words) and length > 1 and spelt[length - 1] != "serve":
            return None  # as in `docker stop llama-server`
        return FoundServer(spelt[:length], words[length:], words[0].where)
    # A program of the user's own, or only flags. Python's -m names a module, and not a model.
    names = [word.partition("=")[0] for word in spelt]
    ends = [index + 1 for index, word in enumerate(spelt) if any(engine.is_program(word) for engine in all_engines())]
    ends += [names.index(flag) for flag in ("--model", "-m") if flag in names and not (runs_module and flag == "-m")]
    if spelt[0].startswith("-"):
        return FoundServer([], words, words[0].where, is_sure=False) if ends else None
    if not ends and not _names_a_cache(spelt):
        return None
    server = FoundServer(spelt[: ends[0]] if ends else spelt, words[ends[0] :] if ends else [], words[0].where)
    server.is_sure = _names_a_cache(spelt)
    if not ends or _names_a_cache(server.program) or (runs_module and not server.is_sure):
        server.refusal = (
            f"{server.where}: the suite does not know what this program does with its flags: {GIVE_THE_LOG}"
        )
    return server


def servers_in_container(reading: Reading, container: Container, depth: int = 0) -> list[FoundServer]:
    words = [*(container.entrypoint or []), *container.arguments]
    spelt = texts(words)
    image = known_part(container.image or "")
    is_engines_image = any(re.search(engine.image, image) for engine in all_engines())
    only_arguments = not spelt or spelt[0].startswith("-") or (is_engines_image and _is_model(spelt[0], image))
    found: list[FoundServer] = []
    if container.entrypoint is None and only_arguments:
        has_model = any(word.partition("=")[0] in ("--model", "-m") for word in spelt)
        if is_engines_image or has_model or _names_a_cache(spelt):
            found = [FoundServer([], words, container.where, is_sure=is_engines_image or _names_a_cache(spelt))]
        if spelt[:1] == ["-c"] and len(spelt) > 1 and not spelt[1].isdigit():
            reason = f"{container.where}: what `-c` means depends on the image's entry point"
            found = [FoundServer([], [], container.where, refusal=f"{reason}: {GIVE_THE_LOG}")] if found else []
    elif script := _script_of_shell(words):
        variables = container.variables
        found = servers_in_script(reading, script[0], variables, None, script[1], container.unseen_variables, depth + 1)
    elif words:
        found = list(_servers_in_call(reading, Call(words), container.variables, depth + 1))
        if not found and (is_engines_image or _names_a_cache(spelt)) and not _HARMLESS.fullmatch(_name(words[0])):
            reason = f"{words[0].where}: the container runs `{_name(words[0])}`, which the suite cannot see into"
            found = [FoundServer([], [], container.where, is_sure=False, refusal=f"{reason}: {GIVE_THE_LOG}")]
    starts_by_itself = container.entrypoint is None and any(re.search(one.server_image, image) for one in all_engines())
    for server in found:
        if starts_by_itself and not only_arguments:
            reason = f"{words[0].where}: read as meant, but such an image starts the server by itself"
            server.notes.append(f"{reason}, and would take `{_name(words[0])}` for a model: set the entry point")
        is_as_written = container.is_command and server.arguments == words[len(words) - len(server.arguments) :]
        if is_as_written:  # with any `env` or `exec` in it
            server.program = spelt[: len(words) - len(server.arguments)]
        server.container = replace(
            container, variables=container.variables | server.variables, is_command=is_as_written
        )
        server.variables = {}
        server.names = container.names
        server.notes = container.notes + server.notes
        server.unseen_variables = server.unseen_variables or container.unseen_variables
        server.add_variable = container.add_variable
    return found


def _is_model(word: str, image: str) -> bool:
    """Tell whether the first argument of an engine's image is a model, and not a program to run in it."""
    if _LIKE_A_PROGRAM.search(word) or word in _SHELLS or _HARMLESS.fullmatch(word) or _program_length([word]):
        return False
    return "/" in word or is_unknown(word) or any(re.search(engine.server_image, image) for engine in all_engines())


def read_script(reading: Reading) -> list[FoundServer]:
    file = reading.file(reading.path)
    return servers_in_script(reading, file.excerpt(), os.environ, reading.path.absolute().parent)
