"""Stands in for `docker`, `podman` or `sudo`, whichever it is called as, and refuses what their manuals do not allow.

A container is a file in $SCRIPTED_CONTAINERS, which says what it was given. As with a real engine, it is no child of
this program, so only `rm --force` ends it.
"""

import argparse
import csv
import json
import os
import re
import signal
import sys
import time
from pathlib import Path

PROGRAM = Path(sys.argv[0]).name
CONTAINERS = Path(os.environ["SCRIPTED_CONTAINERS"])
CDI_GPU = "nvidia.com/gpu="


def require(condition, complaint):
    if not condition:
        sys.exit(f"{PROGRAM}: {complaint}")


def sudo():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("-n", "--non-interactive", action="store_true")
    parser.add_argument("-E", dest="keep_all", action="store_true")
    parser.add_argument("--preserve-env", default="")
    parser.add_argument("-u", "--user")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    require(given.non_interactive, "a terminal is required to read the password")
    kept = ["PATH", "SCRIPTED_CONTAINERS", *given.preserve_env.split(",")]
    variables = {name: value for name, value in os.environ.items() if given.keep_all or name in kept}
    os.execvpe(given.command[0], given.command, variables | {"SUDO_USER": "someone"})


def engine_parser():
    """Return a parser for the options of docker-run(1), podman-run(1) and their `rm` that the tests come to."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", allow_abbrev=False)
    for names in ("-d --detach", "-i --interactive", "-t --tty", "--rm", "--privileged", "--init"):
        run.add_argument(*names.split(), action="store_true")
    for names in ("-e --env", "-v --volume", "-p --publish", "--network --net", "--device", "--gpus", "--name"):
        run.add_argument(*names.split(), action="append", default=[])
    for names in (
        "--restart",
        "--ipc",
        "--shm-size",
        "--runtime",
        "--entrypoint",
        "--env-file",
        "--mount",
        "-w --workdir",
        "-u --user",
    ):
        run.add_argument(*names.split())
    run.add_argument("image")
    run.add_argument("arguments", nargs=argparse.REMAINDER)
    remove = commands.add_parser("rm", allow_abbrev=False)
    remove.add_argument("-f", "--force", action="store_true")
    remove.add_argument("name")
    return parser


def gpus_asked_for(given):
    names = [device.removeprefix(CDI_GPU) for device in given.device if device.startswith(CDI_GPU)]
    for fields in csv.reader(given.gpus if PROGRAM == "docker" else []):  # podman 4 ignores --gpus
        require(len(fields) == 1, "a list of devices has to be in quotes")
        names += fields[0].removeprefix("device=").split(",")
    return names


def run(given):
    require(not (given.rm and given.restart), "--restart and --rm conflict")
    require(not (given.tty and given.interactive and not given.detach), "the input device is not a TTY")
    require(given.network in ([], ["host"]), "the host's network cannot be joined with another")
    require(not (given.network and given.publish), "published ports are discarded on the host's network")
    require(len(given.name) == 1 and re.fullmatch(r"[a-zA-Z0-9][\w.-]+", given.name[0]), "it needs one valid name")
    settings = [setting.partition("=") for setting in given.env]
    container = vars(given) | {
        "gpus": gpus_asked_for(given),
        "env": {name: value if equals else os.environ.get(name) for name, equals, value in settings},
        "as_root": "SUDO_USER" in os.environ,
    }
    (new := CONTAINERS.parent / given.name[0]).write_text(json.dumps(container))
    new.rename(CONTAINERS / given.name[0])
    require(given.image != "crashes", "lost the connection to the container")
    if not given.detach:
        signal.pause()


def remove(given):
    file = CONTAINERS / given.name
    require(given.force, "the container is running")
    require(json.loads(file.read_text())["as_root"] == ("SUDO_USER" in os.environ), "no such container")
    if json.loads(file.read_text())["image"] == "cancelled":  # a runner signals each process, just as it is removed
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(0.5)
    file.unlink()


if PROGRAM == "sudo":
    sudo()
else:
    options = engine_parser().parse_args(sys.argv[2:] if sys.argv[1] == "container" else sys.argv[1:])
    {"run": run, "rm": remove}[options.command](options)
