"""What can keep a launch file's server from starting, although the build takes its flags and passes its cases."""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from tqconf.machine.gpus import GIB, VISIBLE
from tqconf.recipes.launch_files.config_file import start_folders
from tqconf.recipes.launch_files.context import FoundServer
from tqconf.recipes.launch_files.launch import Launch
from tqconf.servers.client import Client
from tqconf.servers.containers import ContainerRun
from tqconf.servers.engines.base import Recipe
from tqconf.servers.launcher import Launcher
from tqconf.servers.ports import HOST, reserve_port
from tqconf.servers.process import ServerProcess
from tqconf.servers.transport import Transport

LOAD_SECONDS = 600
_IN_AN_IMAGE = re.compile(r"/(usr|opt|app|etc|tmp|vllm-workspace)/.*")


def _run_of(server: FoundServer) -> ContainerRun | None:
    return ContainerRun.of(server.container.run) if server.container else None


def _named_gpus(server: FoundServer) -> set[str] | None:
    """Return the GPUs that a server is held to, or None if it may take any."""
    run = _run_of(server)
    lists = [
        names
        for names in (server.environment.variables.get(VISIBLE), (run and run.gpu_names) or None)
        if names is not None
    ]
    return min((set(filter(None, names.split(","))) for names in reversed(lists)), key=len, default=None)


def _gpu_count(server: FoundServer) -> int | None:
    """Return the most GPUs that the server can get, if the file says."""
    counts = [] if (named := _named_gpus(server)) is None else [len(named)]
    if server.container and (run := _run_of(server)):
        counts += [
            int(count[1]) for value in run.values("--gpus") if (count := re.fullmatch(r"(?:count=)?(\d+)", value))
        ]
        asks_for_any = any(map(run.values, ("--gpus", "--runtime", "--device"))) or run.gpu_names
        counts += [0] if server.container.is_command and not asks_for_any else []
    return min(counts, default=None)


def _memory_limit(server: FoundServer) -> float | None:
    given = [*run.values("--memory"), *run.values("-m")] if (run := _run_of(server)) else []
    limit = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)i?b?", given[-1].lower()) if given else None
    return float(limit[1]) * 1024 ** " kmgt".index(limit[2] or " ") if limit else None


def lacking_resources(launch: Launch) -> Iterator[tuple[str, str]]:
    """Yield each GPU or memory that the server needs and the file does not give it, with what to do about that."""
    recipe, server = launch.recipe, launch.server
    needed, given = recipe.settings.gpus, _gpu_count(server)
    if given is not None and given < needed and recipe.engine.asks_for_a_gpu(recipe):
        step = "add --gpus all" if server.container and given == 0 else "give it more GPUs, or lower its parallel sizes"
        yield f"The server needs {needed} GPU{'s' * (needed > 1)}, and the file gives it {given or 'none'}.", step
    if (limit := _memory_limit(server)) and limit < (least := recipe.engine.host_bytes * needed):
        found = f"The container may take {limit / GIB:.1f} GiB of RAM, and the server needs about {least / GIB:.1f}."
        yield found, "raise that limit"
    own = _named_gpus(server)
    for other in launch.other_servers:
        theirs = _named_gpus(other)
        if own is None or theirs is None or own & theirs:
            found = f"The server at {other.where} may share its GPU, and the estimate of memory is for one server."
            yield found, "give each server GPUs of its own, or check a copy of the file that has only this one"
            break


def _place_on_this_machine(launch: Launch, name: str) -> Path | None:
    """Return where a file that the server names would have to be, or None if this machine cannot tell."""
    container = launch.server.container
    if not container:
        places = [folder / name for folder in start_folders(launch.path, launch.server)] or [Path(name)]
        return next((place for place in places if place.exists()), places[0] if places[0].parent.is_dir() else None)
    inside = PurePosixPath(name)
    for target in sorted(container.mounts, key=len, reverse=True):
        if inside.is_relative_to(target):
            source = container.mounts[target]
            return source / inside.relative_to(target) if isinstance(source, Path) and source.exists() else None
    is_published = re.search(launch.recipe.engine.server_image, launch.image or "")  # so it has no file of the user's
    return (
        Path(os.devnull, name.lstrip("/"))
        if is_published and inside.is_absolute() and not _IN_AN_IMAGE.fullmatch(name)
        else None
    )


def missing_files(launch: Launch) -> Iterator[str]:
    """Yield each flag, with its value, that names a file which the server will not find."""
    engine = launch.recipe.engine
    for name, *values in (flag.item for flag in launch.written):
        is_path = len(values) == 1 and re.fullmatch(r"[./][^\s{]*|[^\s{]+\.(gguf|jinja2?|json)", values[0])
        if is_path and re.fullmatch(engine.reads_files, name):
            place = _place_on_this_machine(launch, values[0])
            if place is not None and not os.path.exists(place):
                yield f"{name} {values[0]}"


def why_it_does_not_load(recipe: Recipe) -> str | None:
    """Start a server with its real files on the CPU, and stop it as soon as it is ready. Return why it is not."""
    port = reserve_port()
    folder = Path(tempfile.mkdtemp(prefix="tqconf-load-"))
    process = ServerProcess(Launcher(None).command(recipe, port), folder / "server.log")
    client = Client(Transport(f"http://{HOST}:{port}", LOAD_SECONDS), [recipe.engine])
    try:
        while process.alive and process.age < LOAD_SECONDS:
            if client.healthy():
                return None
            time.sleep(0.2)
        return process.root_cause(recipe.engine.owned_by)[0].partition(" (log: ")[0]
    finally:
        process.stop()
        shutil.rmtree(folder)
