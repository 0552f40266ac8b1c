"""Find the servers among a script's commands and in containers, and the commands that run before them."""

import re
import shlex
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from tqconf.recipes.launch_files.context import (
    GIVE_THE_LOG,
    Container,
    FoundServer,
    LaunchFileContext,
    is_unknown,
    known_part,
    unknown_part,
)
from tqconf.recipes.launch_files.docker_run import read_docker_run
from tqconf.recipes.launch_files.environment import Environment
from tqconf.recipes.launch_files.harmless import holds_no_code, is_harmless, only_handles_text
from tqconf.recipes.launch_files.other_servers import why_not_launched
from tqconf.recipes.launch_files.places import Excerpt, Word, assignment, texts
from tqconf.recipes.launch_files.server_words import (
    names_a_cache,
    note_wrapper,
    program_length,
    seems_to_serve,
    server_of,
    wrapper_length,
)
from tqconf.recipes.launch_files.shell_script import Call, follow_script
from tqconf.recipes.launch_files.shell_state import Shell
from tqconf.recipes.launch_files.shell_syntax import as_meant
from tqconf.recipes.launch_files.wrappers import program_name, wrappers_of
from tqconf.report.model import OpenQuestion
from tqconf.servers.containers import engine_position, starts_container
from tqconf.servers.engines import all_engines
from tqconf.text.bad_input import BadInput
from tqconf.text.secret_patterns import is_secret
from tqconf.text.user_files import MOST_NESTING, check_entries

_SHELLS = ("sh", "bash", "dash", "ash", "zsh")
_STARTS_NO_SERVER = re.compile(  # whatever it names
    r"cp|mv|ln|sed|awk|find|chmod|chown|install|tar|unzip|wget|curl|patch|git|c?make|ninja|pip\d?|apt(-get)?|hf"
    r"|huggingface-cli|systemctl|alias|source|\.|eval"
)
_LIKE_A_PROGRAM = re.compile(r"\.(sh|py)$|(^|/)s?bin/|^(python[\d.]*|vllm|serve|env|exec)$")
_RUNS_A_SERVICE = re.compile(r"(docker|podman)[ -]compose (\S+ ){0,12}?(run|up)( |$)")
_GIVE_THE_COMPOSE_FILE = "give that file with the server's command in it, or the server's log"


def _name(word: Word) -> str:
    return program_name(word.text)


def _unreadable(where: str, reason: str, advice: str = GIVE_THE_LOG, *, is_sure: bool = True) -> FoundServer:
    return FoundServer([], [], where, is_sure=is_sure, refusal=f"{where}: {reason}: {advice}")


def _unknown_but_no_secret(words: list[Word]) -> str:
    """Return what to ask for, of a command whose words cannot be told apart yet."""
    needed = [
        word
        for before, word in pairwise(["", *texts(words)])
        if not is_secret(word.rpartition("=")[0]) and not (before.startswith("-") and is_secret(before))
    ]
    return unknown_part("".join(needed))


class _Search:
    """Goes through the commands of one script or container, in the order in which they run."""

    def __init__(self, file_context: LaunchFileContext, depth: int, container: Container | None = None) -> None:
        check_entries(depth, "the script", "levels of functions and scripts", MOST_NESTING)
        self.found: list[FoundServer] = []
        self.setup: list[str] = []
        self._file_context = file_context
        self._depth = depth
        self._sourced_by: dict[str, str] = {}  # for a command of a container's helper, the `source` that runs it
        self._container = container
        self._on_host = container is None
        self._may_have_left: str | None = None  # the branch in which another server takes the shell's place

    def script(self, shell: Shell, excerpt: Excerpt) -> None:
        def run(call: Call) -> None:
            for server in self.command(call):
                server.notes = [*shell.assumptions(server.environment), *server.notes]
                server.questions = [*shell.questions, *server.questions]
                shell.has_started_server |= server.is_sure

        follow_script(shell, excerpt, run)

    def command(self, call: Call) -> list[FoundServer]:
        """Take note of a command, and return the servers that it starts."""
        words = call.words[wrappers_of(texts(call.words)).length :]
        servers = self._servers(call) if words else None
        for server in servers or []:
            if unknown_cause := call.uncertain or self._may_have_left:
                server.depends_on += unknown_part(f"{call.uncertain}{self._may_have_left}")
                server.refusal = (
                    f"{server.where}: whether this server starts depends on {known_part(unknown_cause)}: {GIVE_THE_LOG}"
                )
            elif call.placeholder:
                server.refusal = f"{call.placeholder}: write its value in its place"
            helpers = {text: source for text, source in self._sourced_by.items() if source != call.sourced_by}
            server.setup = [helpers.get(text, text) for text in self.setup] + server.setup
            server.written_before = server.written_before or len(self._file_context.written)
        if servers and call.words[0].text == "exec":
            self._may_have_left = self._may_have_left or call.uncertain
        self.found += servers or []
        check_entries(len(self.found), "the file", "servers", 200)

        is_a_program = servers is None or not all(server.is_sure for server in servers)
        may_write = is_a_program and bool(words) and not is_harmless(texts(words))
        names_its_output = bool(words) and (_name(words[0]) == "tee" or (may_write and not _docker_run_in(words)))
        self._file_context.note_written([*call.written_files, *(texts(words[1:]) if names_its_output else [])])
        if may_write or (not servers and not all(map(holds_no_code, call.written_files))):
            self.setup.append(call.text)
            self._sourced_by |= {call.text: call.sourced_by} if call.sourced_by and self._container else {}
        return servers or []

    def _servers(self, call: Call) -> list[FoundServer] | None:
        """Return the servers that a command starts, or None if it is an ordinary program."""
        wrappers = wrappers_of(texts(call.words))
        words = call.words[wrappers.length :]
        first = words[0]
        if only_handles_text(first.text) or _STARTS_NO_SERVER.fullmatch(_name(first)) or is_harmless(texts(words)):
            return None
        if _RUNS_A_SERVICE.match(" ".join([_name(first), *texts(words[1:])])):
            reason = "the entry point and the variables of this service are in a compose file"
            return [_unreadable(first.where, reason, _GIVE_THE_COMPOSE_FILE, is_sure=seems_to_serve(texts(words)))]

        if run := _docker_run_in(words):
            start, end = run
            servers = self._in_docker_run(call, words[start:end], words[end:], wrappers.passed_on(call.environment()))
            for container in filter(None, (server.container for server in servers)):
                container.run = _sudo_in(call.words) + container.run
        elif script := _script_of_shell(words):
            start, excerpt, arguments = script
            environment = wrappers.passed_on(call.environment())
            servers = self._in_shell(call, words[start:], excerpt, arguments, environment)
            if not servers and not start:
                return []  # its commands have been noted one by one
        elif plain := server_of(words):
            start = wrapper_length(plain.program)
            servers = [self._started_by(call, plain, wrappers.passed_on(call.environment()))]
            if plain.program:
                plain.program[:0] = texts(call.words[wrappers.not_needed : wrappers.length])
        else:
            return self._hidden_in(words)

        for server in servers if start else []:
            note_wrapper(server, words[:start])
        return servers or None

    def _started_by(self, call: Call, server: FoundServer, environment: Environment) -> FoundServer:
        server.environment = environment
        server.folder, server.has_moved = call.folder, call.has_moved
        if first := call.first_word:
            server.add_variable = lambda text, name, value: first.preceded_by(text, assignment(name, value))
        return server

    def _in_docker_run(self, call: Call, run: list[Word], rest: list[Word], outside: Environment) -> list[FoundServer]:
        try:
            container = read_docker_run(self._file_context, run, rest, outside, call.folder if self._on_host else None)
        except BadInput as error:
            server = FoundServer([], [], run[0].where, is_sure=seems_to_serve(texts(rest)), refusal=str(error))
            return [replace(server, depends_on=_unknown_but_no_secret(rest))]
        return servers_in_container(self._file_context, container, self._depth)

    def _in_shell(
        self, call: Call, words: list[Word], excerpt: Excerpt, arguments: list[Word], environment: Environment
    ) -> list[FoundServer]:
        """Return the servers of a `sh -c`."""
        shell = Shell(self._file_context, environment, call.folder, arguments, container=self._container)
        shell.scope.has_moved = call.has_moved
        shell.program = _name(words[0])
        options = texts(words[1 : len(words) - len(arguments) - 1])
        shell.set_options(options)
        if self._on_host and any(re.fullmatch(r"-\w*[li]\w*|--login", option) for option in options):
            found = f"{words[0].where}: this shell first reads your profile, which may set variables."
            shell.questions.append(OpenQuestion(found, "start it without -l and -i"))
        inner = _Search(self._file_context, self._depth + 1, self._container)
        inner.script(shell, excerpt)
        if not inner.found:
            self.setup += inner.setup
        return inner.found

    def _hidden_in(self, words: list[Word]) -> list[FoundServer] | None:
        """Return a server that cannot be read, if the command may start one."""
        first = words[0]
        if reason := why_not_launched(command=" ".join(texts(words))):
            return [FoundServer([], [], first.where, is_sure=False, refusal=f"{first.where}: {reason}")]
        if is_unknown(first.text) and not _name(first):
            reason = str(self._file_context.why_unknown(first.text))
            server = FoundServer([], [], first.where, is_sure=False, refusal=f"{reason}: {GIVE_THE_LOG}")
            return [replace(server, depends_on=_unknown_but_no_secret(words))]
        if hidden := next((word for word in words if " -" in word.text and program_length(word.text.split())), None):
            return [_unreadable(hidden.where, f"the server's command is a string that `{_name(first)}` runs")]
        return None


def _docker_run_in(words: list[Word]) -> tuple[int, int] | None:
    """Return where the words `docker run` start and end."""
    for index, word in enumerate(words):
        after = texts(words[index + 1 : index + 3])
        if (after[:1] == ["run"] or after == ["container", "run"]) and starts_container([known_part(word.text)]):
            return index, index + after.index("run") + 2
    return None


def _sudo_in(words: list[Word]) -> list[str]:
    """Return the `sudo` that a command runs its container engine with, and its options. Empty if there is none."""
    position = engine_position([known_part(word.text) for word in words])
    for index, word in enumerate(words[:position]):
        if _name(word) == "sudo":
            return texts(words[index:position]) if position else [word.text]
    return []


def _script_of_shell(words: list[Word]) -> tuple[int, Excerpt, list[Word]] | None:
    """Return where a `sh -c` starts, its script, and its arguments."""
    start = next((index for index, word in enumerate(words) if _name(word) in _SHELLS), len(words))
    has_script = False
    for index, word in enumerate(words[start + 1 :], start + 1):
        if re.fullmatch(r"[-+]\w+|--[\w-]*", word.text) or re.fullmatch(r"[-+]\w*o", words[index - 1].text):
            has_script = has_script or bool(re.fullmatch(r"-\w*c\w*", word.text))
        elif has_script and (place := word.place or word.used_at):
            return start, place.inside(word.text), words[index + 1 :]
        else:
            break
    return None


def _search_container(file_context: LaunchFileContext, container: Container, words: list[Word], depth: int) -> _Search:
    search = _Search(file_context, depth + 1, container)
    folder = Path(container.workdir) if container.workdir else None
    search.command(Call(words, shlex.join(texts(words)), lambda: container.environment, folder))
    return search


def setup_in_container(file_context: LaunchFileContext, container: Container, words: list[Word]) -> list[str]:
    """Return what may change a build, of a command that a hook or an init container runs."""
    search = _search_container(file_context, container, words, depth=0)
    return [shlex.join(texts(words))] if search.found else search.setup


def servers_in_container(file_context: LaunchFileContext, container: Container, depth: int = 0) -> list[FoundServer]:
    words = [*(container.entrypoint or []), *container.arguments]
    spelt = texts(words)
    image = known_part(container.image or "")
    is_engines_image = any(re.search(engine.image, image) for engine in all_engines())
    only_arguments = not spelt or spelt[0].startswith("-") or (is_engines_image and _is_model(spelt[0], image))
    found: list[FoundServer] = []
    if (reason := why_not_launched(image=image)) and not program_length(" ".join(spelt).split()):
        found = [FoundServer([], [], container.where, is_sure=False, refusal=f"{container.where}: {reason}")]
    elif container.entrypoint is None and only_arguments:
        has_model = any(word.partition("=")[0] in ("--model", "-m") for word in spelt)
        if is_engines_image or has_model or names_a_cache(spelt):
            is_sure = is_engines_image or names_a_cache(spelt)
            found = [FoundServer([], words, container.where, container.environment, is_sure=is_sure)]
        if found and spelt[:1] == ["-c"] and len(spelt) > 1 and not spelt[1].isdigit():
            found = [_unreadable(container.where, "what `-c` means depends on the image's entry point")]
    elif words:
        found = _search_container(file_context, container, words, depth).found
        is_opaque = not (_script_of_shell(words) or only_handles_text(spelt[0]))
        if not found and is_opaque and (is_engines_image or names_a_cache(spelt)):
            reason = f"the container runs `{_name(words[0])}`, which the suite cannot see into"
            found = [_unreadable(words[0].where, reason, is_sure=False)]
    starts_by_itself = container.entrypoint is None and any(re.search(one.server_image, image) for one in all_engines())
    for server in found:
        if server.container:
            server.refusal = f"{server.where}: one container starts another: give the inner `docker run` by itself"
        if starts_by_itself and not only_arguments:
            reason = f"such an image starts the server by itself, and would take `{_name(words[0])}` for a model"
            server.questions.append(OpenQuestion(f"{words[0].where}: {reason}.", "set the container's entry point"))
        is_as_written = container.is_command and server.arguments == words[len(words) - len(server.arguments) :]
        if is_as_written:  # with any `env` or `exec` in it
            server.program = spelt[: len(words) - len(server.arguments)]
        server.container = replace(container, is_command=is_as_written)
        server.names = container.names
        server.notes = container.notes + server.notes
        server.questions = container.questions + server.questions
        server.setup = container.setup + server.setup
        server.add_variable = container.add_variable
    return found


def _is_model(word: str, image: str) -> bool:
    """Tell whether the first argument of an engine's image is a model, and not a program to run in it."""
    if _LIKE_A_PROGRAM.search(word) or word in _SHELLS or only_handles_text(word) or program_length([word]):
        return False
    return "/" in word or is_unknown(word) or any(re.search(engine.server_image, image) for engine in all_engines())


def read_script(file_context: LaunchFileContext) -> list[FoundServer]:
    excerpt = file_context.file(file_context.path).excerpt()
    shell = Shell(file_context, Environment(is_inherited=True), file_context.path.absolute().parent, None)
    if named := re.match(r"#!.*?\b(sh|dash|ash|zsh)\b", excerpt.text):
        shell.program = named[1]
    search = _Search(file_context, 0)
    search.script(shell, as_meant(excerpt, file_context.questions))
    return search.found
