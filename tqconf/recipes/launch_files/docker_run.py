"""Read the words of a `docker run` or a `podman run`."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from tqconf.recipes.launch_files.context import Container, LaunchFileContext, is_unknown, known_part, refusal
from tqconf.recipes.launch_files.environment import Environment
from tqconf.recipes.launch_files.places import InCommand, Word, texts
from tqconf.recipes.launch_files.supplied import AT_THE_START
from tqconf.servers.containers import run_option
from tqconf.text.redaction import remember

_RELATIVE_PATH = {  # each ends where such a path starts in the option's value
    "--env-file": r"^(?=[\w.])",
    "--volume": r"^(?=\.)",
    "--mount": r"(^|,)(source|src)=(?=\.)",
}
_READ_BY_DOCKER = re.compile(r"(DOCKER|CONTAINER)_\w+")
_IMAGE = re.compile(r"\w[\w./:@-]*")


def _options(file_context: LaunchFileContext, words: list[Word]) -> Iterator[tuple[str, Word | None, list[Word]]]:
    """Take docker's options from the front of `words`. Yield the name and the value of each, and its words."""
    while words and words[0].text.startswith("-"):
        taken = [words.pop(0)]
        text = taken[0].text
        if text == "--":
            return
        name, attached, takes_next = run_option(text)
        if reason := file_context.why_unknown(name):
            raise refusal(reason)
        if takes_next and words:
            taken.append(words.pop(0))
        value = taken[1] if len(taken) > 1 else Word(attached, taken[0].where) if attached else None
        yield name, value, taken


def _anchored(name: str, value: str, folder: Path) -> str | None:
    """Return an option's value with its relative path made absolute, if it has one: servers start in another folder."""
    pattern = _RELATIVE_PATH.get(name)
    found = re.search(pattern, value) if pattern else None
    return f"{value[: found.end()]}{folder}/{value[found.end() :]}" if found else None


def _setting(file_context: LaunchFileContext, text: str, outside: Environment) -> dict[str, str]:
    """Return the variable of a `NAME=value`, or of a name alone, which takes its value from outside if it has one."""
    name, equals, value = text.partition("=")
    found = value if equals or is_unknown(name) else outside.get(name)
    if not equals and name in file_context.supplied and outside.inherits(name):
        found = file_context.supplied.take(name, AT_THE_START) or None
    remember({name: found or ""})
    return {} if found is None else {name: found}


def _env_file(file_context: LaunchFileContext, path: Path, outside: Environment) -> dict[str, str]:
    """Read a file of --env-file. Unlike compose, `docker run` takes quotes and `$` as they are."""
    file = file_context.file(path)
    variables: dict[str, str] = {}
    for line in re.finditer(r"(?m)^[ \t]*([^#\s].*)", file.text):
        file_context.count_work(1)
        if not re.match(r"[^\s=]+(=|$)", line[1]):
            raise refusal(f"{file.where(line.start())}: `docker run` rejects this line", "write it as NAME=value")
        variables |= _setting(file_context, line[1], outside)
    return variables


def _mount(name: str, value: str, folder: Path | None) -> tuple[str, Path | None]:
    """Return where an option mounts something, and the path outside if it has one."""
    if name == "--mount":
        fields = dict(re.findall(r"(\w+)=([^,]*)", value))
        target = fields.get("target") or fields.get("dst") or fields.get("destination") or value
        source = (fields.get("source") or fields.get("src", "")) if fields.get("type") == "bind" else ""
    elif name == "--volume" and ":" in value:
        source, target = value.split(":")[:2]
        source = source if source.startswith(("/", ".")) else ""  # otherwise it names a volume
    else:
        source, target = "", value.partition(":")[0]
    is_known = source and not is_unknown(source) and (folder or os.path.isabs(source))
    return target, (folder or Path()) / source if is_known else None


def read_docker_run(
    file_context: LaunchFileContext, run: list[Word], rest: list[Word], outside: Environment, folder: Path | None
) -> Container:
    """`run` ends with the word `run`. `outside` has the variables of the shell that runs it."""
    container = Container(texts(run), None, None, list(rest), Environment(), run[0].where, is_command=True)
    given: dict[str, str | None] = {}
    for name, value, words in _options(file_context, container.arguments):
        anchored = _anchored(name, value.text, folder) if value and folder else None
        container.run += [name, anchored] if anchored else texts(words)
        if name in ("--env-host", "--env-merge", "--unsetenv", "--volumes-from", "--secret"):
            raise refusal(f"{words[0].where}: the suite does not follow {name}", "write out what it stands for")
        if value is None:
            continue
        if name == "--env":
            given |= _setting(file_context, value.text, outside) or dict.fromkeys([value.text])
        elif name == "--env-file" and folder and os.path.isfile(folder / value.text):
            file_context.check_not_written(value.text, value.where)
            container.environment = container.environment.changed(_env_file(file_context, folder / value.text, outside))
        elif name == "--env-file":
            reason = f"{value.where} takes variables from {known_part(value.text, '?')}, which is not at hand"
            container.environment = container.environment.overridden(file_context.unknown(reason))
        elif name == "--entrypoint":
            container.entrypoint = [value] if value.text else []
        elif name == "--name" and not is_unknown(value.text):
            container.names = [value.text]
        elif name == "--workdir":
            container.workdir = value.text
        elif name in ("--volume", "--mount", "--tmpfs"):
            target, source = _mount(name, value.text, folder)
            container.mounts[known_part(target, "?")] = source
            container.check_mount(file_context, target, value.where)
    container.environment = container.environment.changed(given)
    container.outside = {
        name: text
        for name, text in outside.variables.items()
        if not is_unknown(text) and (_READ_BY_DOCKER.fullmatch(name) or container.environment.get(name) == text)
    }
    if not container.arguments:
        raise refusal(f"{container.where}: `docker run` names no image", "check that each line ends with a backslash")
    image = container.arguments.pop(0)
    container.image = image.text
    if not _IMAGE.fullmatch(known_part(image.text, "x")) or not re.match(r"\w", image.text):
        raise refusal(
            file_context.why_unknown(image.text) or f"{image.where}: the image's name is not where it should be"
        )
    if isinstance(place := image.used_at, InCommand):
        container.add_variable = lambda text, name, value: place.preceded_by(
            text, shlex.join(["-e", f"{name}={value}"])
        )
    return container
