"""Read a launch file of any format, or a recipe that ships with the suite."""

from dataclasses import replace
from pathlib import Path

from tqconf.paths import FIXTURES
from tqconf.recipes.launch_files.context import LaunchFileContext, refusal
from tqconf.recipes.launch_files.formats import choose, servers_in_file
from tqconf.recipes.launch_files.launch import Launch, launch_of
from tqconf.recipes.launch_files.server_log import is_log, read_log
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


def _read(path: Path, service: str | None, option: str) -> Launch:
    try:
        with path.open("rb") as file:
            head = file.read(MOST_MIB * MIB + 1)
            if is_log(head):
                return launch_of(
                    LaunchFileContext(path, {}), "log", choose(read_log(head, file), service, option), service
                )
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    file_context = LaunchFileContext(path, {path: decoded(head, path)})
    try:
        kind, servers = servers_in_file(file_context)
    except RecursionError:
        raise BadInput("it is nested too deeply to be read") from None
    server = choose(servers, service, option)
    others = [other for other in servers if other is not server and other.is_sure and kind != "manifest"]
    return replace(launch_of(file_context, kind, server, service), other_servers=others)


def _about(path: Path, error: BadInput) -> BadInput:
    names_the_file = str(error).startswith((f"{path}: ", f"{path} ", f"cannot read {path}"))
    return BadInput(one_line(str(error) if names_the_file else f"{path}: {error}"))


def read_launch(name: str, service: str | None = None, *, option: str = "--service") -> Launch:
    """Return the server that a file starts. Raise BadInput, which names the line, unless that is certain.

    `option` is how the user chooses among several servers.
    """
    path = _path_of(name)
    try:
        return _read(path, service, option)
    except BadInput as error:
        raise _about(path, error) from None


def recipe_to_start(launch: Launch, *, on_canary: bool = False) -> Recipe:
    """Return a file's server for the suite to start. Raise BadInput if the suite cannot start it as the file does."""
    if launch.why_cannot_start:
        raise _about(launch.path, refusal(launch.why_cannot_start, "the suite needs that to start the server"))
    recipe = launch.recipe
    return recipe.engine.on_canary(recipe) if on_canary or recipe.canary else recipe
