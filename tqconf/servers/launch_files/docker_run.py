"""Read the words of a `docker run` or a `podman run`."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from tqconf.core.redaction import remember
from tqconf.servers.containers import run_option
from tqconf.servers.launch_files.places import InCommand, Word, texts
from tqconf.servers.launch_files.reading import Container, Reading, is_unknown, known_part, refusal

_RELATIVE_PATH = {  # each ends where such a path starts in the option's value
    "--env-file": r"^(?=[\w.])",
    "--volume": r"^(?=\.)",
    "--mount": r"(^|,)(source|src)=(?=\.)",
}
_IMAGE = re.compile(r"\w[\w./:@-]*")


def _options(reading: Reading, words: list[Word]) -> Iterator[tuple[str, Word | None, list[Word]]]:
    """Take docker's options from the front of `words`. Yield the name and the value of each, and its words."""
    while words and words[0].text.startswith("-"):
        taken = [words.pop(0)]
        text = taken[0].text
        if text == "--":
            return
        name, attached, takes_next = run_option(text)
        if reason := reading.why_unknown(name):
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


def read_docker_run(
    reading: Reading, run: list[Word], rest: list[Word], outside: Mapping[str, str], folder: Path | None
) -> Container:
    """`run` ends with the word `run`. `outside` has the variables of the shell that runs it."""
    container = Container(texts(run), None, None, list(rest), {}, run[0].where, is_command=True)
    from_files: dict[str, str] = {}
    for name, value, words in _options(reading, container.arguments):
        anchored = _anchored(name, value.text, folder) if value and folder else None
        container.run += [name, anchored] if anchored else texts(words)
        if value is None:
            continue
        if name == "--env":
            variable, equals, text = value.text.partition("=")
            if equals or variable in outside or is_unknown(variable):
                container.variables[variable] = text if equals else outside.get(variable, "")
                remember({variable: container.variables[variable]})
        elif name == "--env-file" and folder and os.path.isfile(folder / value.text):
            settings = re.findall(r"(?m)^[ \t]*(\w+)=(.*)", reading.file(folder / value.text).text)
            from_files |= dict(settings)
        elif name == "--env-file":
            missing = known_part(value.text, "?")
            container.unseen_variables = f"{value.where} takes variables from {missing}, which is not at hand"
        elif name == "--entrypoint":
            container.entrypoint = [value] if value.text else []
        elif name == "--name" and not is_unknown(value.text):
            container.names = [value.text]
        elif name == "--workdir":
            container.workdir = value.text
        elif name == "--volume" and folder and len(parts := value.text.split(":")) > 1:
            container.mounts[parts[1]] = folder / parts[0]
        elif name == "--mount" and folder:
            fields = dict(re.findall(r"(\w+)=([^,]*)", value.text))
            target = fields.get("target") or fields.get("dst") or fields.get("destination", "")
            container.mounts[target] = folder / (fields.get("source") or fields.get("src", ""))
    container.variables = from_files | container.variables
    if not container.arguments:
        raise refusal(f"{container.where}: `docker run` names no image", "check that each line ends with a backslash")
    image = container.arguments.pop(0)
    container.image = image.text
    if not _IMAGE.fullmatch(known_part(image.text, "x")) or not re.match(r"\w", image.text):
        raise refusal(reading.why_unknown(image.text) or f"{image.where}: the image's name is not where it should be")
    if isinstance(place := image.used_at, InCommand):
        container.add_variable = lambda text, name, value: place.preceded_by(
            text, shlex.join(["-e", f"{name}={value}"])
        )
    return container
