"""Start a server in a container, so that it has its GPUs and can be reached and removed."""

import csv
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import NamedTuple

from tqconf.machine.gpus import Gpu, showing_only
from tqconf.outcomes.errors import HarnessError
from tqconf.servers.process import Command

_ENGINES = ("docker", "podman")
_SHORT_SWITCHES = "ditPq"
_SWITCHES = re.compile(
    r"--(rm|rmi|detach|interactive|tty|privileged|init|read-only(-tmpfs)?|publish-all|quiet|replace|sig-proxy|env-host"
    r"|no-(healthcheck|hosts|hostname)|oom-kill-disable|disable-content-trust|use-api-socket|http-proxy|tls-verify"
    r"|unsetenv-all|passwd|rootfs)"
)
_LONG_NAMES = {"-a": "--attach", "-e": "--env", "-p": "--publish", "-v": "--volume", "-w": "--workdir"}
_OURS_TO_SET = re.compile(
    r"-|--(detach|interactive|tty|attach)"  # it runs in the foreground, with no terminal
    r"|--(name|cidfile|restart|rm)"  # several may be up at once, and none outlasts the run
    r"|--(net(work)?(-alias)?|publish(-all)?|link|ip6?|mac-address|pod)"  # it is on the host's network
    r"|--gpus"
)
_CDI_GPU = "nvidia.com/gpu="  # how the Container Device Interface names one
_NVIDIA_VISIBLE = "NVIDIA_VISIBLE_DEVICES"


class RunOption(NamedTuple):
    name: str  # a lone dash for short switches, such as -itd
    value: str | None
    takes_next: bool  # whether its value is the next word


def run_option(word: str) -> RunOption:
    """Read one word among the options of `docker run`, such as --rm, --name=x, -itd, -itp or -eNAME=value."""
    if word.startswith("--"):
        name, equals, value = word.partition("=")
        return RunOption(name, value if equals else None, not equals and not _SWITCHES.fullmatch(name))
    letters = word[1:].lstrip(_SHORT_SWITCHES)
    if not letters or letters.startswith("="):
        return RunOption("-", None, takes_next=False)
    name = f"-{letters[0]}"
    return RunOption(_LONG_NAMES.get(name, name), letters[1:].removeprefix("=") or None, len(letters) == 1)


def engine_position(launch: Sequence[str]) -> int | None:
    return next((index for index, word in enumerate(launch) if PurePath(word).name in _ENGINES), None)


def starts_container(launch: Sequence[str]) -> bool:
    position = engine_position(launch)
    return position == 0 or (position is not None and PurePath(launch[0]).name == "sudo")


@dataclass(frozen=True)
class ContainerRun:
    """The parts of a `docker run` or a `podman run`."""

    sudo: list[str]  # with its options; empty if it is not used
    engine: list[str]  # with what stands before `run`
    options: list[RunOption]
    image: list[str]  # with what follows it

    @classmethod
    def of(cls, launch: Sequence[str]) -> "ContainerRun":
        position = engine_position(launch) or 0
        if "run" not in launch[position:]:
            raise HarnessError(f"the suite can start and stop a container only with `{launch[position]} run`")
        run = launch.index("run", position)
        options, rest = [], list(launch[run + 1 :])
        while rest and rest[0].startswith("-") and rest[0] != "--":
            option = run_option(rest.pop(0))
            options.append(option._replace(value=rest.pop(0)) if option.takes_next and rest else option)
        return cls(list(launch[:position]), list(launch[position:run]), options, rest)

    def values(self, name: str) -> list[str]:
        return [option.value for option in self.options if option.name == name and option.value]

    @property
    def variables(self) -> dict[str, str]:
        return dict(setting.split("=", 1) for setting in self.values("--env") if "=" in setting)

    @property
    def cdi_gpus(self) -> list[str]:
        return [device.removeprefix(_CDI_GPU) for device in self.values("--device") if device.startswith(_CDI_GPU)]

    @property
    def gpu_names(self) -> str:
        """The numbers or UUIDs of the GPUs that it asks for, with commas. Empty if it asks for all, or for a count."""
        fields = [field for row in csv.reader(self.values("--gpus")) for field in row]
        names = [field.removeprefix("device=") for field in fields if field.startswith("device=")] + self.cdi_gpus
        return ",".join(name for name in names or [self.variables.get(_NVIDIA_VISIBLE, "")] if name != "all")

    def gpu_options(self, gpus: Sequence[Gpu]) -> list[str]:
        if self.cdi_gpus or PurePath(self.engine[0]).name == "podman":  # whose --gpus does nothing before version 5
            return [word for gpu in gpus for word in ("--device", _CDI_GPU + gpu.uuid)]
        uuids = ",".join(gpu.uuid for gpu in gpus)
        return ["--gpus", f'"device={uuids}"'] if gpus else []  # Docker reads this as CSV, hence the quotes

    def as_seen_inside(self, gpus: Sequence[Gpu]) -> list[Gpu]:
        """Number the GPUs as NVML does in the container. It shows only these, unless the container is privileged."""
        if any(option.name == "--privileged" and option.value != "false" for option in self.options):
            return list(gpus)
        on_host = sorted(gpu.index for gpu in gpus)
        return [replace(gpu, index=on_host.index(gpu.index)) for gpu in gpus]


def _is_replaced(option: RunOption, variables: Sequence[str]) -> bool:
    value = option.value or ""
    if option.name == "--env":
        return value.partition("=")[0] in variables
    return bool(_OURS_TO_SET.fullmatch(option.name)) or (option.name == "--device" and value.startswith(_CDI_GPU))


def _spelled(option: RunOption) -> list[str]:
    if option.value is None:
        return [option.name]
    return [f"{option.name}={option.value}"] if _SWITCHES.fullmatch(option.name) else [option.name, option.value]


def in_container(
    command: Command, launch: Sequence[str], variables: Sequence[str], gpus: Sequence[Gpu], *, by_uuid: bool
) -> Command:
    """Give a `docker run` the GPUs, the host's loopback, and a name to be removed by: it is not our child.

    `variables` are the names of the recipe's own. Their values may be secret, so they stay out of the command.
    """
    run = ContainerRun.of(launch)
    name = f"tqconf-{secrets.token_hex(4)}"
    settings = {**command.variables, **showing_only(run.as_seen_inside(gpus), by_uuid=by_uuid)}
    replaced = [*settings, _NVIDIA_VISIBLE]
    passed = [variable for variable in variables if variable not in replaced]
    shared = [*filter(None, [command.reads]), *(gpu.lock_file() for gpu in gpus)]

    options = ["--name", name, "--rm", "--network", "host", *run.gpu_options(gpus)]
    for setting in [*passed, *(f"{key}={value}" for key, value in settings.items() if value is not None)]:
        options += ["--env", setting]
    for path in shared:
        options += ["--volume", f"{path}:{path}:ro"]
    for option in run.options:
        options += [] if _is_replaced(option, replaced) else _spelled(option)

    engine = run.engine
    if run.sudo:  # which has no terminal to ask for a password on, and drops the variables that it is not told to keep
        kept = [f"--preserve-env={','.join(passed)}"] if passed else []
        engine = [run.sudo[0], "--non-interactive", *kept, *run.sudo[1:], *engine]
    words = [*engine, "run", *options, *run.image, *command.words[len(launch) :]]
    return replace(command, words=words, cleanup=[*engine, "rm", "--force", name])
