"""Read the containers of a Kubernetes manifest, in whichever kind of workload they stand."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from tqconf.core.redaction import remember
from tqconf.core.user_files import check_command_length
from tqconf.servers.launch_files.commands import servers_in_container
from tqconf.servers.launch_files.places import Excerpt
from tqconf.servers.launch_files.reading import Container, FoundServer, Reading, refusal
from tqconf.servers.launch_files.yaml_tree import Entry, yaml_string

ConfigMaps = Mapping[str | None, Mapping[str, str]]


def _pods(entry: Entry) -> Iterator[Entry]:
    if entry.list_at("containers"):
        yield entry
    else:
        for child in [*entry.items, *(value for _, value in entry.pairs)]:
            yield from _pods(child)


def read_manifest(reading: Reading, documents: list[Entry]) -> list[FoundServer]:
    objects = [item for document in documents for item in document.list_at("items") or [document]]
    config_maps: ConfigMaps = {
        item.text_at("metadata", "name"): {key: value.text for key, value in data.fields.items()}
        for item in objects
        if item.text_at("kind") == "ConfigMap" and (data := item.get("data"))
    }
    found: list[FoundServer] = []
    for item in objects:
        workload = item.text_at("metadata", "name") or ""
        for pod in _pods(item):
            for entry in pod.list_at("containers"):
                container = _container(reading, entry, pod, config_maps)
                name = entry.text_at("name") or ""
                container.names = [f"{workload}/{name}", workload, name]
                found += servers_in_container(reading, container)
    return found


def _container(reading: Reading, entry: Entry, pod: Entry, config_maps: ConfigMaps) -> Container:
    variables: dict[str, str] = {}
    unseen = None

    def expand(excerpt: Excerpt) -> Excerpt:
        """Put in each `$(NAME)` that the container has. Kubernetes leaves the others as they are."""
        parts = []
        for found in re.finditer(r"\$\$|\$\(([A-Za-z_][\w.-]*)\)", excerpt.text):
            if found[1] is None or found[1] in variables:
                parts.append((*found.span(), variables[found[1]] if found[1] else "$"))
            elif unseen or found[1].isupper():
                reason = unseen or f"{excerpt.where(found.start())}: $({found[1]}) is not set"
                parts.append((*found.span(), reading.unknown(reason)))
        check_command_length(len(excerpt.text) + sum(len(new) for _, _, new in parts))
        return excerpt.substituted(parts)

    for source in entry.list_at("envFrom"):
        if (name := source.text_at("configMapRef", "name")) and name in config_maps:
            variables |= {(source.text_at("prefix") or "") + key: value for key, value in config_maps[name].items()}
        else:
            unseen = f"{source.where} takes variables from the cluster"
    for setting in entry.list_at("env"):
        name = setting.text_at("name") or ""
        reference = setting.get("valueFrom", "configMapKeyRef")
        known = config_maps.get(reference.text_at("name"), {}) if reference else {}
        if value := setting.get("value"):
            variables[name] = expand(value.excerpt).text
        elif reference and (key := reference.text_at("key") or "") in known:
            variables[name] = known[key]
        elif setting.get("valueFrom"):
            variables[name] = reading.unknown(f"{setting.where}: the value of {name} is in the cluster")
        else:
            variables[name] = ""
    remember(variables)

    def add_variable(text: str, name: str, value: str) -> str:
        return entry.with_child(text, "env", f"{{name: {name}, value: {yaml_string(value)}}}", is_list=True)

    command, arguments = entry.get("command"), entry.get("args")
    for words in (command, arguments):
        if words and not words.is_list:
            raise refusal(f"{words.where}: Kubernetes takes a list here", "give the manifest that the cluster runs")
    return Container(
        run=["docker", "run", "--rm", "--gpus", "all", "--ipc", "host"],
        image=entry.text_at("image"),
        entrypoint=(command.words(expand) or None) if command else None,
        arguments=arguments.words(expand) if arguments else [],
        variables=variables,
        where=entry.where,
        mounts=dict(_mounted_files(entry, pod, config_maps)),
        workdir=entry.text_at("workingDir"),
        unseen_variables=unseen,
        add_variable=add_variable,
    )


def _mounted_files(entry: Entry, pod: Entry, config_maps: ConfigMaps) -> Iterator[tuple[str, Path | str]]:
    """Yield the path and the text of each file that a ConfigMap of this manifest gives the container."""
    volumes = {volume.text_at("name"): volume for volume in pod.list_at("volumes")}
    for mount in entry.list_at("volumeMounts"):
        if not (volume := volumes.get(mount.text_at("name"))):
            continue
        files = config_maps.get(volume.text_at("configMap", "name"), {})
        renamed = {item.text_at("key"): item.text_at("path") for item in volume.list_at("configMap", "items")}
        for key, text in files.items():
            name = renamed.get(key) if renamed else key
            if name and mount.text_at("subPath") in (None, name):
                yield f"{mount.text_at('mountPath')}/{'' if mount.get('subPath') else name}", text
