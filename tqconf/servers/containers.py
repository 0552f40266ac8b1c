"""Start a server in a container, so that it can be reached and removed."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tqconf.core.errors import HarnessError
from tqconf.servers.process import Command

_OURS_TO_SET = ("--name", "--network", "--net", "--restart")


def starts_container(launch: Sequence[str]) -> bool:
    return bool(launch) and Path(launch[0]).name in ("docker", "podman")


def in_container(command: Command, launch: Sequence[str], variables: Sequence[str]) -> Command:
    """Give a `docker run` the host's loopback, the variables, and a name to be removed by: it is not our child."""
    if "run" not in launch:
        raise HarnessError(f"the suite can start and stop a container only with `{launch[0]} run`")
    name = f"tqconf-{secrets.token_hex(4)}"
    options_start = launch.index("run") + 1
    words = [*launch[:options_start], "--name", name, "--network", "host"]
    words += [word for variable in variables for word in ("--env", variable)]
    words += ["--volume", f"{command.reads}:{command.reads}:ro"] if command.reads else []
    theirs = iter(launch[options_start:])
    for word in theirs:
        if word in _OURS_TO_SET:
            next(theirs, None)
        elif word.partition("=")[0] not in (*_OURS_TO_SET, "--detach") and not re.fullmatch("-[dit]+", word):
            words.append(re.sub(r"^-[dit]+(?=[epvw]$)", "-", word))  # as in -dp 8000:8000
    return replace(command, words=[*words, *command.words[len(launch) :]], cleanup=[launch[0], "rm", "--force", name])
