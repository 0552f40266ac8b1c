"""Tell whether the words of one command start a server, and where its flags begin."""

import re
from collections.abc import Sequence
from dataclasses import replace

from tqconf.recipes.launch_files.context import GIVE_THE_LOG, FoundServer, known_part
from tqconf.recipes.launch_files.environment import Environment
from tqconf.recipes.launch_files.other_servers import why_not_launched
from tqconf.recipes.launch_files.places import Word, texts
from tqconf.recipes.launch_files.wrappers import SETTING, program_name
from tqconf.report.model import OpenQuestion
from tqconf.servers.engines import all_engines

_OTHER_PROGRAM = re.compile(r"llama-(cli|bench|perplexity|quantize|imatrix)|(sglang|lmdeploy|aphrodite|trtllm)\b.*")
_REWRITING = ("ssh", "xargs", "parallel")  # they split the command's words again, or add more
_ELSEWHERE = ("docker", "podman", "nerdctl", "kubectl", "oc", "apptainer", "singularity", "enroot")
_AS_ANOTHER_USER = ("sudo", "su", "doas", "runuser", "systemd-run")
_ONLY_PRINTS = ("--help", "-h", "--version", "--list-devices")


def program_length(words: Sequence[str]) -> int:
    """Return how many words come before the model and the flags, if they name a known server. Otherwise 0."""
    for index, word in enumerate(words):
        if any(engine.is_program(known_part(word)) for engine in all_engines()):
            launch = [known_part(one) for one in words[max(index - 2, 0) : index + 1]]
            if any(engine.is_named_by(launch) for engine in all_engines()):
                return index + 1
    return 0


def names_a_cache(words: Sequence[str]) -> bool:
    names = {known_part(word).partition("=")[0].replace("_", "-") for word in words}
    return any(engine.aliases.get(name, name) in engine.cache_flags for engine in all_engines() for name in names)


def seems_to_serve(words: Sequence[str]) -> bool:
    return names_a_cache(words) or program_length(words) > 0


def wrapper_length(program: list[str]) -> int:
    """Return how many words of a server's program come before its own name, or before the Python that runs it."""
    for index in reversed(range(len(program))):
        name = program_name(program[index])
        if name.startswith("python") and program[index + 1 : index + 2] == ["-c"]:
            return len(program)  # it runs code of the user's own
        if re.fullmatch(r"python[\d.]*", name) or any(
            engine.installed_launch[:1] == (name,) for engine in all_engines()
        ):
            return index
    return len(program) - 1 if program_length(program[-1:]) else 0


def note_wrapper(server: FoundServer, wrapper: list[Word]) -> None:
    """Say that a program which the suite does not know stands before the server."""
    name, where = program_name(wrapper[0].text) or "?", wrapper[0].where
    if name in _REWRITING:
        server.refusal = (
            server.refusal or f"{where}: `{name}` may change the server's words and variables: {GIVE_THE_LOG}"
        )
    if any(program_name(word.text) in _ELSEWHERE for word in wrapper) and not server.container:
        found = f"{where}: `{name}` runs the server in a container, whose build and variables are not known."
        settings = [SETTING.fullmatch(word.text.removeprefix("--env=")) for word in wrapper]
        server.environment = Environment({setting[1]: setting[2] for setting in settings if setting})
    else:
        if name in _AS_ANOTHER_USER:
            server.environment = replace(server.environment, is_inherited=False)
        found = f"{where}: the server runs through `{name}`, which may change its flags, its variables or its build."
    advice = f"run `tqconf check` through `{name}` too, on a file that has only the server's own command"
    server.questions.append(OpenQuestion(found, advice, about_the_subject=True))


def server_of(words: list[Word]) -> FoundServer | None:
    """Return the server that a plain command starts, if it seems to start one."""
    spelt = texts(words)
    runs_module = re.search("python", spelt[0], re.IGNORECASE) and spelt[1:2] == ["-m"] and len(spelt) > 2
    if _OTHER_PROGRAM.fullmatch(program_name(spelt[2 if runs_module else 0])):
        return None
    if any(word in _ONLY_PRINTS for word in spelt) or "bench" in spelt[:3]:
        return None
    if length := program_length(spelt):
        if length == len(words) and length > 1 and spelt[length - 1] != "serve":
            return None  # as in `docker start llama-server`
        return FoundServer(spelt[:length], words[length:], words[0].where)
    if why_not_launched(command=" ".join(spelt)):
        return None
    # A program of the user's own, or only flags. Python's -m names a module, and not a model.
    names = [word.partition("=")[0] for word in spelt]
    ends = [index + 1 for index, word in enumerate(spelt) if any(engine.is_program(word) for engine in all_engines())]
    ends += [names.index(flag) for flag in ("--model", "-m") if flag in names and not (runs_module and flag == "-m")]
    if spelt[0].startswith("-"):
        return FoundServer([], words, words[0].where, is_sure=False) if ends else None
    if not ends and not names_a_cache(spelt):
        return None
    server = FoundServer(spelt[: ends[0]] if ends else spelt, words[ends[0] :] if ends else [], words[0].where)
    server.is_sure = names_a_cache(spelt)
    if not ends or names_a_cache(server.program) or (runs_module and not server.is_sure):
        reason = "the suite does not know what this program does with its flags"
        server.refusal = f"{server.where}: {reason}: {GIVE_THE_LOG}"
    return server
