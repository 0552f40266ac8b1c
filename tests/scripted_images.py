"""A stand-in for `docker build` and `docker run` that really runs the commands, for a machine with no container engine.

An image is a folder in $IMAGES with its Python in /venv. A container is a copy of it, which borrows the host's system
folders in a mount namespace. It sees only the variables that it is given. It has no GPU, and no named volumes.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import quote


def image_folder(images, name):
    return Path(images, quote(name, safe=""))


def copy_image(name, folder):
    image = image_folder(os.environ["IMAGES"], name)
    if not image.is_dir():
        print(f"Unable to find image '{name}' locally", file=sys.stderr)
        sys.exit(125)
    subprocess.run(["cp", "--archive", "--link", "--no-target-directory", image, folder], check=True)


def execute(root, command, volumes=(), variables=(), workdir="/"):
    """Run a command with `root` as its root folder, and return its status."""
    own = {"/tmp", "/venv", "/tqconf"}
    system = [f"{path}:{path}" for path in Path("/").iterdir() if path.is_dir() and str(path) not in own]
    bytecode = Path(os.environ["IMAGES"], "bytecode")
    for folder in (bytecode, root / "tmp"):
        folder.mkdir(exist_ok=True)
    script = []
    for volume in [*system, f"{bytecode}:/bytecode", *(volume for volume in volumes if volume.startswith("/"))]:
        source, target, *mode = volume.split(":")
        (place := root / target.lstrip("/")).mkdir(exist_ok=True)
        script.append(["mount", "--rbind", *(["-o", *mode] if mode else []), source, str(place)])
    of_image = ["PATH=/venv/bin:/usr/bin:/bin", "HOME=/tmp", "CUDA_VISIBLE_DEVICES=", "PYTHONPYCACHEPREFIX=/bytecode"]
    to_reach_the_index = [f"{name}={value}" for name, value in os.environ.items() if name.startswith("PIP_")]
    environment = ["env", "--ignore-environment", *of_image, *to_reach_the_index, *variables]
    script.append(["exec", "unshare", f"--root={root}", f"--wd={workdir}", *environment, *command])
    return subprocess.call(["unshare", "--map-root-user", "--mount", "sh", "-ec", "\n".join(map(shlex.join, script))])


def run(options):
    lines = [line.lstrip() for file in options.env_file for line in Path(file).read_text().splitlines()]
    settings = [line for line in lines if line and not line.startswith("#")] + options.env
    variables = [
        setting if "=" in setting else f"{setting}={os.environ[setting]}"
        for setting in settings
        if "=" in setting or setting in os.environ
    ]
    with tempfile.TemporaryDirectory(dir=os.environ["IMAGES"]) as root:
        copy_image(options.image, root)
        entry_point = [options.entrypoint] if options.entrypoint else json.loads(Path(root, "ENTRYPOINT").read_text())
        if options.ipc != "host":
            Path(root, "shm").mkdir()
            options.volume.append(f"{root}/shm:/dev/shm")
        return execute(Path(root), [*entry_point, *options.command], options.volume, variables, options.workdir)


def build(options):
    root = image_folder(os.environ["IMAGES"], options.tag)
    arguments = dict(argument.split("=", 1) for argument in options.build_arg)
    for line in Path(options.file).read_text().splitlines():
        match line.split(maxsplit=1):
            case [] | ["#", *_]:
                pass
            case ["ARG", setting]:
                arguments.setdefault(*setting.split("=", 1))
            case ["FROM", name]:
                copy_image(name.replace("${", "{").format(**arguments), root)
            case ["COPY", paths]:
                source, target = paths.split()
                shutil.copytree(Path(options.context, source), root / target.lstrip("/"), symlinks=True)
            case ["RUN", command]:
                if status := execute(root, ["sh", "-c", command]):
                    return status
            case ["ENTRYPOINT" | "CMD" as instruction, words]:
                (root / instruction).write_text(words)
            case _:
                sys.exit(f"the stand-in does not know this line: {line}")
    return 0


def main():
    parser = argparse.ArgumentParser("docker")
    commands = parser.add_subparsers(required=True)

    running = commands.add_parser("run", allow_abbrev=False)
    running.set_defaults(main=run, workdir="/")
    for name in ("--rm", "--init"):
        running.add_argument(name, action="store_true")
    for name in ("--name", "--ipc", "--gpus", "--workdir", "--entrypoint"):
        running.add_argument(name)
    for name in ("--env", "--env-file", "--volume"):
        running.add_argument(name, action="append", default=[])
    running.add_argument("image")
    running.add_argument("command", nargs=argparse.REMAINDER)

    building = commands.add_parser("build", allow_abbrev=False)
    building.set_defaults(main=build)
    building.add_argument("-f", "--file", required=True)
    building.add_argument("-t", "--tag", required=True)
    building.add_argument("--build-arg", action="append", default=[])
    building.add_argument("context")

    options = parser.parse_args()
    return options.main(options)


if __name__ == "__main__":
    sys.exit(main())
