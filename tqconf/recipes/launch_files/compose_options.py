"""Give a compose service's storage, user, devices and limits to the `docker run` that stands for it."""

from pathlib import PurePosixPath

from tqconf.recipes.launch_files.compose_project import Service
from tqconf.recipes.launch_files.context import Container, is_unknown, known_part, refusal
from tqconf.recipes.launch_files.yaml_tree import Entry

_OPTIONS = {  # each key takes a string or a list of them
    "cap_add": "--cap-add",
    "cap_drop": "--cap-drop",
    "cpus": "--cpus",
    "cpuset": "--cpuset-cpus",
    "group_add": "--group-add",
    "ipc": "--ipc",
    "mem_limit": "--memory",
    "runtime": "--runtime",
    "security_opt": "--security-opt",
    "shm_size": "--shm-size",
    "tmpfs": "--tmpfs",
    "user": "--user",
    "working_dir": "--workdir",
}
_SWITCHES = {"init": "--init", "privileged": "--privileged", "read_only": "--read-only"}
_LIMITS = {"cpus": "--cpus", "memory": "--memory"}


def add_options(service: Service, container: Container) -> None:
    entry = service.entry
    container.run += _gpus(service)
    for key, option in _OPTIONS.items():
        container.run += [word for value in service.texts(entry.get(key)) if value for word in (option, value)]
    container.run += [option for key, option in _SWITCHES.items() if service.is_on(entry.get(key))]
    for key, option in _LIMITS.items():
        container.run += (
            [option, value] if (value := service.text(entry.get("deploy", "resources", "limits", key))) else []
        )
    for name, limit in limits.fields.items() if (limits := entry.get("ulimits")) else []:
        values = [limit.get("soft"), limit.get("hard")] if limit.is_mapping else [limit]
        container.run += ["--ulimit", f"{name}={':'.join(str(service.text(value)) for value in values)}"]
    for device in entry.list_at("devices"):
        parts = [device.get(key) for key in ("source", "target", "permissions")] if device.is_mapping else [device]
        container.run += ["--device", ":".join(filter(None, map(service.text, parts)))]
    if any(value.startswith("service:") for value in service.texts(entry.get("ipc"))):
        container.why_cannot_start = f"{entry.where}: it shares the memory of another service"

    container.mounts |= {path.partition(":")[0]: None for path in service.texts(entry.get("tmpfs"))}
    for volume in entry.list_at("volumes"):
        _add_volume(service, container, volume)
    for kind, folder in {"configs": "/", "secrets": "/run/secrets"}.items():
        for item in entry.list_at(kind):
            name = service.text(item.get("source") if item.is_mapping else item) or ""
            target = str(PurePosixPath(folder, service.text(item.get("target")) or name))
            file = service.text(service.project.root.get(kind, name, "file"))
            container.mounts[target] = source = service.project.path(file) if file else None
            container.run += ["--volume", f"{source}:{target}:ro"] if source else []
            if not source:
                container.why_cannot_start = f"{item.where}: only compose can make the file at {target}"


def _gpus(service: Service) -> list[str]:
    entry = service.entry
    requests = [*entry.list_at("deploy", "resources", "reservations", "devices"), *entry.list_at("gpus")]
    names = [name for request in requests for name in service.texts(request.get("device_ids"))]
    if any("=" in name for name in names):  # as in nvidia.com/gpu=0
        return [word for name in names for word in ("--device", name)]
    counts = [count for request in requests if (count := service.text(request.get("count")) or "").isdigit()]
    return ["--gpus", f'"device={",".join(names)}"' if names else counts[0] if counts else "all"]


def _add_volume(service: Service, container: Container, volume: Entry) -> None:
    file_context = service.project.file_context
    if volume.is_mapping:
        source, target = service.text(volume.get("source")) or "", service.text(volume.get("target")) or ""
        kind, mode = service.text(volume.get("type")), "ro" if service.is_on(volume.get("read_only")) else ""
    else:
        first, _, rest = (service.text(volume) or "").partition(":")
        source, (target, _, mode) = (first, rest.partition(":")) if rest else ("", (first, "", ""))
        kind = "bind" if source.startswith(("/", ".", "~")) or is_unknown(source) else "volume"
        if len(source) == 1 and source.isalpha():
            raise refusal(f"{volume.where}: compose takes `{source}:` for a drive of Windows", "use a longer name")
    container.mounts[known_part(target, "?")] = None
    container.check_mount(file_context, target, volume.where)
    if kind == "tmpfs":
        size = service.text(volume.get("tmpfs", "size"))
        container.run += ["--tmpfs", f"{target}:size={size}" if size else target]
        return
    if kind == "bind":
        source = str(service.project.path(source))
        container.mounts[known_part(target, "?")] = None if is_unknown(source) else service.project.path(source)
    elif kind != "volume" or volume.get("volume", "subpath"):
        container.why_cannot_start = f"{volume.where}: the suite does not mount this kind of volume"
    elif source:
        source = _volume_name(service, container, source, volume.where)
    container.run += ["--volume", ":".join(filter(None, [source, target, mode if source else ""]))]


def _volume_name(service: Service, container: Container, key: str, where: str) -> str:
    """Return the name that Docker knows one of the project's volumes by."""
    volumes = service.project.root.get("volumes")
    if not (declared := volumes.fields.get(key) if volumes else None):
        raise refusal(
            f"{where}: compose rejects the volume {key}, which the file does not declare", "add it to `volumes`"
        )
    external = declared.get("external")
    if declared.get("driver_opts") or service.text(declared.get("driver")) not in (None, "local"):
        container.why_cannot_start = (
            f"{declared.where}: only compose can make the volume {key}, which has a driver's settings"
        )
    if external and (external.is_mapping or service.is_on(external)):
        return service.text(declared.get("name") or external.get("name")) or key
    return service.text(declared.get("name")) or f"{service.project.name}_{key}"
