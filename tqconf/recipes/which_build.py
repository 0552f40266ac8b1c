"""Tell whether the build that the suite runs is the one that a launch file would start."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from tqconf.recipes.launch_files.launch import Launch
from tqconf.report.model import OpenQuestion
from tqconf.servers.engines.base import Recipe

# What tools/run-in-image.sh is told, or finds out.
IMAGE, PATCH, SUITE_WAS_ADDED = "TQCONF_IMAGE", "TQCONF_PATCH", "TQCONF_SUITE_WAS_ADDED"
_RELEASE_IMAGE = re.compile(r"(docker\.io/)?vllm/vllm-openai:v(?P<version>\d+(\.\d+)+)(-(x86_64|aarch64|cu\d+))*")
_HOLDS_CODE = re.compile(
    r".*-packages(/.*)?|.*\.(py|pth|so[.\d]*)|/usr(/local)?(/(lib|bin).*)?|(?!.*cache).*/vllm(-workspace)?|/app"
)


def is_inside_its_image(launch: Launch) -> bool:
    return launch.image is not None and os.environ.get(IMAGE) == launch.image


def has_our_plugin(launch: Launch) -> bool:
    """Tell whether the deployment's vLLM may have the suite installed beside it, as TQCONF_BACKEND needs."""
    if not launch.server.container:
        return True
    return not (os.environ.get(SUITE_WAS_ADDED) or re.match(r"(docker\.io/)?vllm/vllm-openai\b", launch.image or ""))


def _code_mounts(launch: Launch) -> dict[str, Path | str | None]:
    mounts = launch.server.container.mounts if launch.server.container else {}
    return {target: source for target, source in mounts.items() if _HOLDS_CODE.fullmatch(target.rstrip("/"))}


def _is_mounted_here(source: Path | str | None, target: str) -> bool:
    with suppress(OSError):
        return isinstance(source, Path) and source.samefile(target)
    return False


def command_in_image(launch: Launch, command: Sequence[str], variables: Mapping[str, str]) -> str:
    """Return the command that runs `tqconf check` in the file's image, after the file's own patch steps."""
    files = [word.rpartition("=")[2] for word in command[2:]]
    paths = {word: Path(word).absolute() for word in files if os.path.isfile(word)}
    mounts = launch.server.container.mounts if launch.server.container else {}
    own = {target: source.absolute() for target, source in mounts.items() if isinstance(source, Path)}
    folders = [*(path.parent for path in paths.values()), *own.values()]
    volumes = [*(f"{folder}:{folder}:ro" for folder in folders), *(f"{own[target]}:{target}:ro" for target in own)]
    settings = {IMAGE: str(launch.image), **variables} | ({PATCH: "; ".join(launch.setup)} if launch.setup else {})
    options = [] if "--tq-device=cpu" in command else ["--gpus", "all", "--ipc", "host"]
    options += [word for volume in dict.fromkeys(volumes) for word in ("-v", volume)]
    options += [word for name, value in settings.items() for word in ("-e", f"{name}={value}")]
    words = [
        word.removesuffix(file) + str(paths.get(file, file)) for word, file in zip(command[2:], files, strict=True)
    ]
    run = [*options, "--entrypoint", "/suite/tools/run-in-image.sh", launch.image or "IMAGE", "check", *words]
    return f'in a checkout of the suite, docker run --rm -v "$PWD:/suite" {shlex.join(run)}'


def _how_it_differs_from_release(version: str | None, subject: Mapping[str, str]) -> str | None:
    """Say why the build that ran is not this release as it was published, if it is not."""
    if version != subject.get("version", "").partition("+cu")[0]:
        return f"version {subject['version']} was run" if "version" in subject else "nothing of it was run"
    if subject.get("edited files") != "none":
        return f"the build that was run is not known to be unchanged (edited files: {subject.get('edited files')})"
    return f"the build that was run has the plugins {plugins}" if (plugins := subject.get("foreign plugins")) else None


def _other_program(launch: Launch, started: Recipe) -> str | None:
    """Return the program that the file starts on the host, unless it is the one that the suite starts."""
    written = launch.server.program or list(launch.recipe.engine.installed_launch)
    search_path = launch.variables.get("PATH")
    name = launch.recipe.launch[0] if launch.recipe.launch else written[0]
    found = shutil.which(name, path=search_path)
    if started.launch:
        ours = shutil.which(started.launch[0])
        is_same = len(written) == 1 and found and ours and os.path.samefile(found, ours)
        return None if is_same else shlex.join([found or name, *written[1:]])
    if not launch.recipe.engine.is_installed_build([Path(name).name, *written[1:]]):
        return shlex.join(written)
    here = Path(sys.executable).parent
    if "/" in name:
        return None if found and Path(found).parent.resolve() == here.resolve() else name
    # A bare name means the first environment on the search path that has the engine. One that is not here may have it.
    users = os.environ.get("PATH", "").split(os.pathsep)
    for folder in map(Path, (search_path or os.pathsep.join(users)).split(os.pathsep)):
        program = folder / launch.recipe.engine.installed_launch[0]
        if folder.resolve() == here.resolve():
            return None
        if not folder.is_dir() and str(folder) not in users:
            return str(program)
        if program.is_file():
            return None if _may_be_run_by(program, here) else str(program)
    return None


def _may_be_run_by(script: Path, folder: Path) -> bool:
    """Tell whether a script's first line leaves it possible that a Python of this folder runs it."""
    with script.open("rb") as file:
        python = re.match(rb"#!\s*(/\S*)/python[\d.]*\s", file.read(1024))
    beside = script.resolve().parent
    home = Path(os.fsdecode(python[1])) if python else beside if (beside / "activate").exists() else folder
    return home.resolve() == folder.resolve()


def _about_the_container(launch: Launch, subject: Mapping[str, str]) -> Iterator[str]:
    release = _RELEASE_IMAGE.fullmatch(launch.image or "")
    other = _how_it_differs_from_release(release["version"], subject) if release else "that was not run"
    if other and not is_inside_its_image(launch):
        yield f"The file runs the image {launch.image or 'that it builds'}, and {other}."
    if mounts := [target for target, source in _code_mounts(launch).items() if not _is_mounted_here(source, target)]:
        yield f"The container has code mounted at {', '.join(mounts)}, which was not run."


def questions_about_the_build(
    launch: Launch, installed: Recipe | None, subject: Mapping[str, str], again: str, in_image: str
) -> Iterator[OpenQuestion]:
    """Yield each way in which the build that ran may differ from the file's.

    `installed` is what the suite starts in place of the file's own program, if it does. `subject` is what the build
    says of itself. `again` is the user's command, and `in_image` the one that runs it in the file's container.
    """
    question = partial(OpenQuestion, about_the_subject=True)
    container = launch.server.container
    installed = installed or (None if launch.recipe.launch else launch.recipe)
    already_run = os.environ.get(PATCH, "") if is_inside_its_image(launch) else ""
    if steps := "; ".join(step for step in launch.setup if step not in already_run):
        found = f"These commands come before the server and may change its build, and were not run: {steps}"
        by_hand = f"run them yourself, take them out of a copy of the file, and give that copy to: {again}"
        yield question(found, in_image if container and installed else by_hand)
    if installed is None:
        return
    if container:
        yield from (question(found, in_image) for found in _about_the_container(launch, subject))
    elif launch.format == "log":
        if other := _how_it_differs_from_release(launch.version, subject):
            version = f"version {launch.version}" if launch.version else "a version that it does not state"
            yield question(f"The log is from {version}, and {other}.", "tqconf check THE_FILE_THAT_STARTS_THE_SERVER")
    elif program := _other_program(launch, installed):
        first_on_path = f"put that first on your PATH, and then: {again}"
        beside = f"with the suite installed in the environment that this uses, and no wrapper in the file: {again}"
        yield question(
            f"The file starts {program}, and that was not run.", first_on_path if installed.launch else beside
        )
