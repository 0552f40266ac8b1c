"""Read a launch file of any format, or a recipe that ships with the suite."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tqconf.paths import FIXTURES
from tqconf.recipes.launch_files.context import FoundServer, LaunchFileContext, known_part, refusal
from tqconf.recipes.launch_files.formats import candidates, choose, servers_in_file
from tqconf.recipes.launch_files.launch import Launch, launch_of, unknowns_of
from tqconf.recipes.launch_files.server_log import is_log, read_log
from tqconf.recipes.launch_files.supplied import OPTION, request_for
from tqconf.servers.engines.base import Recipe
from tqconf.text.bad_input import BadInput
from tqconf.text.redaction import redact
from tqconf.text.user_files import MIB, MOST_MIB, decoded, one_line

SHIPPED = FIXTURES / "recipes"


def _path_of(name: str) -> Path:
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.yaml"))}
    path = Path(name).expanduser()
    if path.exists():
        return path
    if name.lower() not in shipped:
        raise BadInput(redact(f"there is no file or recipe {name!r}; the suite has {', '.join(shipped)}"))
    return shipped[name.lower()]


class _ValuesWanted(BadInput):
    """The message has several lines, and ends with the command that supplies the values."""


def _ask_for_unknowns(
    file_context: LaunchFileContext, servers: list[FoundServer], command: Sequence[str], *, to_start: bool
) -> None:
    """Refuse once, with every value that the user can supply. Of several servers, these may decide which one starts."""
    if len(servers) > 1 and not all(server.depends_on for server in servers):
        return
    if any(server.refusal and not file_context.wanted_for(server.depends_on) for server in servers):
        return  # no value would help
    unknowns = "".join(unknowns_of(file_context, server, to_start=to_start) for server in servers)
    if wanted := file_context.wanted_for(unknowns):
        others = file_context.why_unknown("".join(mark for mark in unknowns if not file_context.wanted_for(mark)))
        raise _ValuesWanted(redact(f"{file_context.path}: {request_for(wanted, others, command)}"))


def _check_values_count(file_context: LaunchFileContext, launch: Launch) -> None:
    """Refuse a value that changes nothing, unless the suite has asked for it and another has settled it."""
    if unused := file_context.supplied.without_effect(launch.files.values()):
        plain = LaunchFileContext(launch.path, launch.files)
        unknowns = "".join(unknowns_of(plain, server, to_start=True) for server in servers_in_file(plain)[1])
        for name in sorted(unused.keys() - {one.name for one in plain.wanted_for(unknowns)}):
            raise BadInput(unused[name])


def _read(
    path: Path, service: str | None, option: str, settings: Sequence[str], command: Sequence[str], to_start: bool
) -> Launch:
    try:
        with path.open("rb") as file:
            head = file.read(MOST_MIB * MIB + 1)
            if is_log(head):
                if settings:
                    raise BadInput(f"a log has all its values, so {OPTION} changes nothing: drop it")
                server = choose(read_log(head, file), service, option)
                return launch_of(LaunchFileContext(path, {}), "log", server, service)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    file_context = LaunchFileContext(path, {path: decoded(head, path)}, settings)
    try:
        kind, servers = servers_in_file(file_context)
    except RecursionError:
        raise BadInput("it is nested too deeply to be read") from None
    _ask_for_unknowns(file_context, candidates(servers, service), command, to_start=to_start)
    server = choose(servers, service, option)
    others = [other for other in servers if other is not server and other.is_sure and kind != "manifest"]
    launch = launch_of(file_context, kind, server, service)
    _check_values_count(file_context, launch)
    return replace(launch, other_servers=others)


def _about(path: Path, error: BadInput) -> BadInput:
    names_the_file = str(error).startswith((f"{path}: ", f"{path} ", f"cannot read {path}"))
    return BadInput(one_line(known_part(str(error) if names_the_file else f"{path}: {error}")))


def read_launch(
    name: str,
    service: str | None = None,
    settings: Sequence[str] = (),
    *,
    command: Sequence[str] = (),
    option: str = "--service",
    to_start: bool = False,
) -> Launch:
    """Return the server that a file starts. Raise BadInput, which names the line, unless that is certain.

    `settings` has each NAME=VALUE of --tq-set. `command` is the user's own, which a refusal repeats with the values
    that it lacks, and `option` is how that chooses among several servers. With `to_start`, the values that only a
    start of the server needs are asked for too.
    """
    path = _path_of(name)
    try:
        return _read(path, service, option, settings, command, to_start)
    except _ValuesWanted:
        raise
    except BadInput as error:
        raise _about(path, error) from None


def recipe_to_start(launch: Launch, *, on_canary: bool = False) -> Recipe:
    """Return a file's server for the suite to start. Raise BadInput if the suite cannot start it as the file does."""
    if launch.why_cannot_start:
        raise _about(launch.path, refusal(launch.why_cannot_start, "the suite needs that to start the server"))
    recipe = launch.recipe
    return recipe.engine.on_canary(recipe) if on_canary or recipe.canary else recipe
