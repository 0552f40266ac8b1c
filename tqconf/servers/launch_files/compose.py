"""Read the services of a compose file."""

import io
import os
import re
from pathlib import Path

from dotenv import dotenv_values

from tqconf.core.errors import BadInput
from tqconf.core.redaction import remember
from tqconf.servers.launch_files.commands import servers_in_container
from tqconf.servers.launch_files.environment import Environment
from tqconf.servers.launch_files.places import InCommand, Word
from tqconf.servers.launch_files.reading import Container, FoundServer, Reading, known_part, refusal
from tqconf.servers.launch_files.word_lists import Interpolator, split_words
from tqconf.servers.launch_files.yaml_tree import Entry, yaml_string

_GIVE_IT_WHOLE = "give what `docker compose config` prints, or the server's log"
_DEFAULT_NAME = re.compile(r"(docker-)?compose\.ya?ml")


def _env_file(reading: Reading, path: Path) -> dict[str, str]:
    values = dotenv_values(stream=io.StringIO(reading.file(path).text), interpolate=False)
    found: dict[str, str] = {}
    for name, value in values.items():
        if value is not None:
            found[name] = Interpolator(reading, {**found, **os.environ}).text(value, f"{name} in {path.name}")
    remember(found)
    return found


def read_compose(reading: Reading, root: Entry) -> list[FoundServer]:
    folder = reading.path.absolute().parent
    if included := root.get("include"):
        raise refusal(f"{included.where}: it includes other files", _GIVE_IT_WHOLE)
    if _DEFAULT_NAME.fullmatch(reading.path.name) and (overrides := sorted(folder.glob("*compose.override.y*ml"))):
        raise refusal(f"compose merges {overrides[0].name} into it", _GIVE_IT_WHOLE)
    variables = (_env_file(reading, folder / ".env") if (folder / ".env").is_file() else {}) | dict(os.environ)
    found: list[FoundServer] = []
    for name, service in root.fields["services"].fields.items():
        try:
            found += servers_in_container(reading, _container(reading, name, service, variables))
        except BadInput as error:  # this may be the service that is wanted, or any other
            found.append(FoundServer([], [], service.where, names=[name], refusal=str(error)))
    return found


def _command(service: Entry, key: str, expand: Interpolator) -> list[Word] | None:
    if not (entry := service.get(key)):
        return None
    if entry.is_list:
        return entry.words(expand)
    words = split_words(expand(entry.excerpt))
    for word in words:
        if isinstance(word.place, InCommand) and re.match(r"[;&|<>#]|\d>", word.place.spelling):
            reason = (
                f"{word.where}: compose gives `{key}` to no shell, so `{word.text[:2]}` does not do what it seems to"
            )
            raise refusal(reason, "take it out, or give the server's log")
    return words


def _container(reading: Reading, name: str, service: Entry, variables: dict[str, str]) -> Container:
    if extended := service.get("extends"):
        raise refusal(f"{extended.where}: {name} extends another service", _GIVE_IT_WHOLE)
    folder = reading.path.absolute().parent
    expand = Interpolator(reading, variables)

    def text(entry: Entry | None) -> str | None:
        return expand(entry.excerpt).text if entry else None

    container = Container(
        run=["docker", "run", "--rm", "--gpus", "all"],
        image=text(service.get("image")),
        entrypoint=_command(service, "entrypoint", expand),
        arguments=_command(service, "command", expand) or [],
        environment=Environment(),
        where=service.where,
        names=[name, *filter(None, [text(service.get("container_name"))])],
        workdir=text(service.get("working_dir")),
    )
    for key, option in {"ipc": "--ipc", "shm_size": "--shm-size", "working_dir": "--workdir"}.items():
        container.run += [option, value] if (value := text(service.get(key))) else []

    for volume in service.list_at("volumes"):
        if volume.is_mapping:
            source, target, mode = text(volume.get("source")), text(volume.get("target")), ""
        else:
            source, _, rest = (text(volume) or "").partition(":")
            target, _, mode = rest.partition(":")
        container.mounts[target or source or "?"] = None
        if source and target:
            is_path = source.startswith(("/", ".", "~"))
            container.mounts[target] = path = Path(os.path.normpath(folder / os.path.expanduser(source)))
            container.run += ["--volume", ":".join([str(path) if is_path else source, target, *filter(None, [mode])])]

    files = service.get("env_file")
    for file in (files.items if files.is_list else [files]) if files else []:
        path = folder / (text(file.get("path") if file.is_mapping else file) or "")
        if os.path.isfile(path):
            container.environment = container.environment.changed(_env_file(reading, path))
        else:
            missing = known_part(path.name, "?")
            reason = f"{file.where} takes variables from {missing}, which is not at hand"
            container.environment = container.environment.overridden(reading.unknown(reason))

    environment = service.get("environment")
    if environment and not (environment.is_list or environment.is_mapping):
        raise BadInput(f"{environment.where}: compose takes a list or a mapping here")
    settings = (
        {key: None if value.is_null else text(value) for key, value in environment.fields.items()}
        if environment
        else {}
    )
    for item in service.list_at("environment"):
        key, equals, value = (text(item) or "").partition("=")
        settings[key] = value if equals else None
    container.environment = container.environment.changed(  # a name alone takes its value from outside
        {key: variables.get(key) if setting is None else setting for key, setting in settings.items()}
    )
    remember(container.environment.variables)

    def add_variable(whole: str, key: str, value: str) -> str:
        value = value.replace("$", "$$")
        is_list = not (environment and environment.is_mapping)
        spelling = yaml_string(f"{key}={value}") if is_list else f"{key}: {yaml_string(value)}"
        return service.with_child(whole, "environment", spelling, is_list=is_list)

    container.add_variable = add_variable
    for is_set, how in {False: "not set", True: "from your environment or .env"}.items():
        if names := [key for key, was_set in expand.looked_up.items() if was_set == is_set and key != "HOME"]:
            container.notes.append(f"read with these variables {how}: {', '.join(names[:20])}")
    return container
