"""Read the services of a compose file."""

import os
import re

from tqconf.recipes.launch_files.commands import servers_in_container, setup_in_container
from tqconf.recipes.launch_files.compose_options import add_options
from tqconf.recipes.launch_files.compose_project import GIVE_IT_WHOLE, Project, Service
from tqconf.recipes.launch_files.context import Container, FoundServer, LaunchFileContext, known_part, refusal
from tqconf.recipes.launch_files.env_files import read_env_file
from tqconf.recipes.launch_files.environment import Environment
from tqconf.recipes.launch_files.places import InCommand, Word
from tqconf.recipes.launch_files.word_lists import Interpolator, split_words
from tqconf.recipes.launch_files.yaml_tree import Entry, yaml_string
from tqconf.text.bad_input import BadInput
from tqconf.text.redaction import remember

_KEY = re.compile(  # of a service. Compose rejects any other, such as a misspelt one.
    r"x-.*|annotations|attach|blkio_config|build|cap_(add|drop)|cgroup(_parent)?|command|configs|container_name|cpu\w+"
    r"|credential_spec|depends_on|deploy|develop|device_cgroup_rules|devices|dns\w*|domainname|entrypoint|env_file"
    r"|environment|expose|external_links|extra_hosts|gpus|group_add|healthcheck|hostname|image|init|ipc|isolation"
    r"|label_file|labels|links|logging|mac_address|mem\w+|models|network_mode|networks|oom_\w+|pid|pids_limit|platform"
    r"|ports|post_start|pre_stop|privileged|profiles|provider|pull_\w+|read_only|restart|runtime|scale|secrets"
    r"|security_opt|shm_size|stdin_open|stop_\w+|storage_opt|sysctls|tmpfs|tty|ulimits|use_api_socket|user|userns_mode"
    r"|uts|volumes|working_dir"
)
_SPLIT_AS_BY_A_SHELL = re.compile(r"""'[^']*'|"(?:[^"\\]|\\["\\])*"|\\[ "'\\]""")
_SEEMS_SPECIAL = re.compile(r"""[;&|<>()`\\]|^#""")


def read_compose(file_context: LaunchFileContext, root: Entry) -> list[FoundServer]:
    project = Project.of(file_context, root)
    found: list[FoundServer] = []
    for name, entry in root.fields["services"].fields.items():
        service = Service(project, entry, Interpolator(file_context, project.variables.get))
        try:
            found += servers_in_container(file_context, _container(name, service))
        except BadInput as error:  # this may be the service that is wanted, or any other
            found.append(FoundServer([], [], entry.where, names=[name], refusal=str(error)))
    return found


def _command(service: Service, entry: Entry | None) -> list[Word] | None:
    if not entry:
        return None
    if entry.is_list:
        return entry.words(service.expand)
    words = split_words(service.expand(entry.excerpt))
    for word in words:
        spelling = word.place.spelling if isinstance(word.place, InCommand) else ""
        if special := _SEEMS_SPECIAL.search(_SPLIT_AS_BY_A_SHELL.sub("x", spelling)):
            reason = f"{word.where}: compose gives this to no shell, so `{special[0]}` does not do what it seems to"
            raise refusal(reason, "take it out, write the words as a list, or give the server's log")
    return words


def _check_keys(name: str, entry: Entry) -> None:
    if extended := entry.get("extends"):
        raise refusal(f"{extended.where}: {name} extends another service", GIVE_IT_WHOLE)
    if tagged := entry.first_tagged():
        raise refusal(f"{tagged.where}: a tag such as !reset belongs to a file that is merged", GIVE_IT_WHOLE)
    for key, value in entry.fields.items():
        if not _KEY.fullmatch(key):
            raise refusal(
                f"{value.where}: the suite does not know a service's key {key!r}", "correct it, or take it out"
            )


def _written_variables(service: Service) -> dict[str, str | None]:
    """Return the variables of `environment`. A name alone takes its value from outside, or else is unset."""
    if not (environment := service.entry.get("environment")):
        return {}
    if not (environment.is_list or environment.is_mapping):
        raise BadInput(f"{environment.where}: compose takes a list or a mapping here")
    settings = {key: None if value.is_null else service.text(value) for key, value in environment.fields.items()}
    for item in environment.items:
        key, equals, value = (service.text(item) or "").partition("=")
        if key != key.rstrip():
            raise refusal(f"{item.where}: compose rejects a space after a variable's name", "write it as NAME=value")
        settings[key] = value if equals else None
    return {key: service.project.variables.get(key) if value is None else value for key, value in settings.items()}


def _environment(service: Service) -> Environment:
    project, file_context = service.project, service.project.file_context
    written = _written_variables(service)
    environment = Environment()
    for file in files.one_or_more if (files := service.entry.get("env_file")) else []:
        if file.get("format"):
            raise refusal(f"{file.where}: the suite reads an env_file only in the default format", GIVE_IT_WHOLE)
        path = project.path(service.text(file.get("path") if file.is_mapping else file) or "")
        file_context.count_work(len(environment.changes))
        if os.path.isfile(path):
            found = read_env_file(
                file_context, path, lambda name: project.variables.get(name, written.get(name)), environment.get
            )
            environment = environment.changed(found)
        else:
            reason = f"{file.where} takes variables from {known_part(path.name, '?')}, which is not at hand"
            environment = environment.overridden(file_context.unknown(reason))
    environment = environment.changed(written)
    remember(environment.variables)
    return environment


def _container(name: str, service: Service) -> Container:
    entry = service.entry
    _check_keys(name, entry)
    container = Container(
        run=["docker", "run", "--rm"],
        image=service.text(entry.get("image")),
        entrypoint=_command(service, entry.get("entrypoint")),
        arguments=_command(service, entry.get("command")) or [],
        environment=_environment(service),
        where=entry.where,
        names=[name, *service.texts(entry.get("container_name"))],
        workdir=service.text(entry.get("working_dir")),
        setup=[f"docker compose build {name}"] if entry.get("build") else [],
    )
    add_options(service, container)
    for hook in entry.list_at("post_start"):
        words = _command(service, hook.get("command")) or []
        container.setup += setup_in_container(service.project.file_context, container, words)

    def add_variable(whole: str, key: str, value: str) -> str:
        value = value.replace("$", "$$")
        is_list = not ((environment := entry.get("environment")) and environment.is_mapping)
        spelling = yaml_string(f"{key}={value}") if is_list else f"{key}: {yaml_string(value)}"
        return entry.with_child(whole, "environment", spelling, is_list=is_list)

    container.add_variable = add_variable
    for is_set, how in {False: "not set", True: "from your environment or .env"}.items():
        if names := [key for key, was_set in service.expand.looked_up.items() if was_set == is_set and key != "HOME"]:
            container.notes.append(f"read with these variables {how}: {', '.join(names[:20])}")
    return container
