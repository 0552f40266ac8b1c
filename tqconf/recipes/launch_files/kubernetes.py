"""Read the containers of a Kubernetes manifest, in whichever kind of workload they stand."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from tqconf.recipes.launch_files.commands import servers_in_container, setup_in_container
from tqconf.recipes.launch_files.context import Container, FoundServer, LaunchFileContext, refusal
from tqconf.recipes.launch_files.environment import Environment
from tqconf.recipes.launch_files.places import Excerpt
from tqconf.recipes.launch_files.yaml_tree import Entry, yaml_string
from tqconf.text.redaction import remember
from tqconf.text.user_files import check_command_length

ConfigMaps = Mapping[str | None, Mapping[str, str]]  # those of one namespace, by name


def _pods(entry: Entry) -> Iterator[Entry]:
    if entry.list_at("containers"):
        yield entry
    else:
        for child in [*entry.items, *(value for _, value in entry.pairs)]:
            yield from _pods(child)


def _config_maps(objects: list[Entry]) -> dict[str | None, ConfigMaps]:
    """Return the ConfigMaps of each namespace. Objects that name none are applied to one, whichever that is."""
    found: dict[str | None, dict[str | None, Mapping[str, str]]] = {}
    for item in objects:
        if item.text_at("kind") == "ConfigMap":
            data = {key: value.text for key, value in entry.fields.items()} if (entry := item.get("data")) else {}
            found.setdefault(item.text_at("metadata", "namespace"), {})[item.text_at("metadata", "name")] = data
    return dict(found)


def read_manifest(file_context: LaunchFileContext, documents: list[Entry]) -> list[FoundServer]:
    objects = [item for document in documents for item in document.list_at("items") or [document]]
    config_maps = _config_maps(objects)
    found: list[FoundServer] = []
    for item in objects:
        workload = item.text_at("metadata", "name") or ""
        at_hand = config_maps.get(item.text_at("metadata", "namespace"), {})
        for pod in _pods(item):
            volumes = {volume.text_at("name"): volume for volume in pod.list_at("volumes")}
            first = [one for init in pod.list_at("initContainers") for one in _init_setup(file_context, init, at_hand)]
            for entry in pod.list_at("containers"):
                container = _container(file_context, entry, at_hand)
                name = entry.text_at("name") or ""
                container.names = [f"{workload}/{name}", workload, name]
                hook = entry.get("lifecycle", "postStart", "exec", "command")
                hooked = setup_in_container(file_context, container, hook.words(lambda text: text)) if hook else []
                file_context.count_work(len(first))
                container.setup = first + hooked
                for mount in entry.list_at("volumeMounts"):
                    _add_mount(file_context, container, mount, volumes.get(mount.text_at("name")), at_hand)
                container.run += _security_options(entry, pod)
                found += servers_in_container(file_context, container)
    return found


def _init_setup(file_context: LaunchFileContext, entry: Entry, config_maps: ConfigMaps) -> list[str]:
    container = _container(file_context, entry, config_maps)
    if container.entrypoint is None:
        return [f"the entry point of the init container {entry.text_at('name')}, from the image {container.image}"]
    return setup_in_container(file_context, container, [*container.entrypoint, *container.arguments])


def _limits(entry: Entry) -> list[str]:
    """Return a container's GPUs and its limit on memory, as options of `docker run`."""
    memory = re.fullmatch(r"([\d.]+[KMG]?)i?", entry.text_at("resources", "limits", "memory") or "")
    gpus = entry.text_at("resources", "limits", "nvidia.com/gpu") or "all"
    return ["--gpus", gpus, *(["--memory", memory[1].lower()] if memory else [])]


def _container(file_context: LaunchFileContext, entry: Entry, config_maps: ConfigMaps) -> Container:
    variables: dict[str, str] = {}
    unseen = None

    def expand(excerpt: Excerpt) -> Excerpt:
        """Put in each `$(NAME)` that the container has. Kubernetes leaves the others as they are."""
        parts = []
        for found in re.finditer(r"\$\$|\$\(([A-Za-z_][\w.-]*)\)", excerpt.text):
            name = found[1]
            if name is None:
                parts.append((*found.span(), "$"))
            elif name in variables or unseen or name.isupper():
                not_set = f"{excerpt.where(found.start())}: $({name}) is not set"
                value = variables[name] if name in variables else unseen or file_context.unknown(not_set)
                parts.append((*found.span(), file_context.value_of(name, value)))
        check_command_length(len(excerpt.text) + sum(len(new) for _, _, new in parts))
        return excerpt.substituted(parts)

    for source in entry.list_at("envFrom"):
        prefix = source.text_at("prefix") or ""
        if (name := source.text_at("configMapRef", "name")) and name in config_maps:
            variables |= {prefix + key: value for key, value in config_maps[name].items()}
        else:  # the last source of a variable wins
            unseen = file_context.unknown(f"{source.where} takes variables from the cluster")
            variables |= {name: unseen for name in variables if name.startswith(prefix)}
        file_context.count_work(len(variables))
    for setting in entry.list_at("env"):
        name = setting.text_at("name") or ""
        reference = setting.get("valueFrom", "configMapKeyRef")
        known = config_maps.get(reference.text_at("name"), {}) if reference else {}
        if value := setting.get("value"):
            value.check_is_string()
            variables[name] = expand(value.excerpt).text
        elif reference and (key := reference.text_at("key") or "") in known:
            variables[name] = known[key]
        elif setting.get("valueFrom"):
            variables[name] = file_context.unknown(f"{setting.where}: the value of {name} is in the cluster")
        else:
            variables[name] = ""
    remember(variables)

    def add_variable(text: str, name: str, value: str) -> str:
        return entry.with_child(text, "env", f"{{name: {name}, value: {yaml_string(value)}}}", is_list=True)

    command, arguments = entry.get("command"), entry.get("args")
    for words in (command, arguments):
        if words and not words.is_list:
            raise refusal(f"{words.where}: Kubernetes takes a list here", "give the manifest that the cluster runs")
    workdir = entry.text_at("workingDir")
    return Container(
        run=["docker", "run", "--rm", *_limits(entry), "--ipc", "host", *(["--workdir", workdir] if workdir else [])],
        image=entry.text_at("image"),
        entrypoint=(command.words(expand) or None) if command else None,
        arguments=arguments.words(expand) if arguments else [],
        environment=Environment(variables, unseen=unseen),
        where=entry.where,
        workdir=workdir,
        add_variable=add_variable,
    )


def _security_options(entry: Entry, pod: Entry) -> list[str]:
    """Return the options of `docker run` that stand for a container's securityContext."""

    def setting(key: str) -> str | None:
        return entry.text_at("securityContext", key) or pod.text_at("securityContext", key)

    options = []
    if user := setting("runAsUser"):
        options += ["--user", ":".join(filter(None, [user, setting("runAsGroup")]))]
    if group := setting("fsGroup"):
        options += ["--group-add", group]
    switches = {"readOnlyRootFilesystem": "--read-only", "privileged": "--privileged"}
    return options + [option for key, option in switches.items() if (setting(key) or "").lower() == "true"]


def _add_mount(
    file_context: LaunchFileContext, container: Container, mount: Entry, volume: Entry | None, config_maps: ConfigMaps
) -> None:
    """Give a container one of its pod's volumes, or say why `docker run` cannot."""
    target, part = mount.text_at("mountPath") or "?", mount.text_at("subPath")
    container.mounts[target] = None
    host_path = volume.text_at("hostPath", "path") if volume and not mount.get("subPathExpr") else None
    if host_path:
        container.mounts[target] = source = Path(host_path, part or "")
        mode = ":ro" if (mount.text_at("readOnly") or "").lower() == "true" else ""
        container.run += ["--volume", f"{source}:{target}{mode}"]
    elif volume and "emptyDir" in volume.fields and not container.setup:  # which might fill it
        container.run += [] if target.rstrip("/") == "/dev/shm" else ["--volume", target]  # it has the host's
    else:
        container.why_cannot_start = (
            container.why_cannot_start or f"{mount.where}: only the cluster has what is mounted at {target}"
        )
    if volume:
        files = config_maps.get(volume.text_at("configMap", "name") or "", {})
        renamed = {item.text_at("key"): item.text_at("path") for item in volume.list_at("configMap", "items")}
        file_context.count_work(len(files) + len(renamed))
        for key, text in files.items():
            name = renamed.get(key) if renamed else key
            if name and part in (None, name):
                container.mounts[str(PurePosixPath(target, "" if part else name))] = text
