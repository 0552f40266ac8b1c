"""Read generated launch files, and compare each with what bash or docker-compose makes of it.

For more seeds than the tests have: python -m tests.recipes.launch_files.differential scripts 200 5000
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from itertools import pairwise
from pathlib import Path
from unittest import mock

from tests.recipes.launch_files import generated_compose, generated_scripts
from tests.support import ROOT, unavailable
from tqconf.recipes.recipe_files import read_launch
from tqconf.servers.containers import ContainerRun
from tqconf.text.bad_input import BadInput

COMPOSE = ROOT / ".venvs" / "compose" / "bin" / "docker-compose"
WATCHED = {*generated_scripts.NAMES, *generated_scripts.CALLERS, "UNSET"}
RECORDER = (
    """#!/bin/bash\n{{ printf '%s\\0' "${{0##*/}}" "$@"; printf '\\1'; /usr/bin/env -0; printf '\\2'; }} >> {}\n"""
)


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)


def recorded(root, command, folder, variables):
    """Run a command where the servers and docker only record their words and variables, and return those."""
    write(root, {"record": ""})
    write(root / "bin", dict.fromkeys(["vllm", "llama-server", "docker"], RECORDER.format(root / "record")))
    for stub in (root / "bin").iterdir():
        stub.chmod(0o755)
    variables = variables | {"PATH": f"{root}/bin:/usr/bin:/bin"}
    ended, held = os.pipe()  # it closes when the last process has ended, even one in the background
    subprocess.run(command, cwd=folder, env=variables, input="", capture_output=True, pass_fds=[held])
    os.close(held)
    os.read(ended, 1)
    os.close(ended)
    starts = [record.split("\1") for record in (root / "record").read_text().split("\2")[:-1]]
    return [(words.split("\0")[:-1], dict(one.split("=", 1) for one in env.split("\0")[:-1])) for words, env in starts]


def read(path, variables, service=None):
    with mock.patch.dict(os.environ, variables, clear=True):
        try:
            return read_launch(str(path), service)
        except BadInput as error:
            return error


def differences(launch, callers, words, variables):
    """Compare a launch with the words and variables that a server really got. What the reader disclaims may differ."""
    ours = [word.text for word in launch.server.arguments]
    if ours != words:
        yield f"words: {ours} for {words}"
    said = " ".join([*launch.notes, *(question.found for question in launch.open_questions)])
    for name in sorted(WATCHED):
        value = launch.variables.get(name, callers.get(name) if launch.inherits(name) else None)
        is_disclaimed = f"{name} is left out" in said or f"{name} was left out" in said or "were not seen" in said
        if value != variables.get(name) and (name in launch.variables or not is_disclaimed):
            yield f"{name}: {value!r} for {variables.get(name)!r}"


def inside_container(words, outside, folder):
    """Return the words and the variables that the generated options of `docker run` give a container."""
    image = words.index(generated_scripts.IMAGE)
    options = [part for word in words[:image] for part in (word.split("=", 1) if word[:6] == "--env=" else [word])]
    pairs = list(pairwise(options))
    files = [folder / value for option, value in pairs if option == "--env-file"]
    settings = [line.lstrip() for file in files for line in file.read_text().splitlines() if line[0] != "#"]
    settings += [value for option, value in pairs if option in ("-e", "--env")]
    variables = {}
    for name, equals, value in (setting.partition("=") for setting in settings):
        variables[name] = value if equals else outside.get(name)
    return words[image + 1 :], variables


def judge_script(seed, root):
    """Return "read", "refused", or "misread" with the differences."""
    script, folder = generated_scripts.Script(seed), root / "work"
    callers = generated_scripts.CALLERS | {"HOME": str(root), "PATH": "/usr/bin:/bin"}
    write(folder, script.files)
    launch = read(folder / "start.sh", callers)
    if isinstance(launch, BadInput):
        return "refused", [str(launch)]
    if any("exits before it starts" in question.found for question in launch.open_questions):
        return "refused", ["it exits first"]
    write(folder, script.hidden)
    starts = recorded(root, ["/bin/bash", folder / "start.sh"], folder, callers)
    if len(starts) != 1:
        is_disclaimed = not starts and launch.setup  # a file that was not at hand may exit, and a program may fail
        return "refused" if is_disclaimed else "misread", [f"bash starts {len(starts)} servers"]
    (((program, *words), variables),) = starts
    if program == "docker":
        words, variables = inside_container(words, variables, folder)
    found = list(differences(launch, callers, words[1:] if program == "vllm" else words, variables))
    return "misread" if found else "read", found


def storage_differences(launch, service, volumes):
    run = ContainerRun.of(launch.recipe.launch)
    mounts = []
    for mount in service.get("volumes", []):
        source = mount.get("source")
        source = volumes[source]["name"] if source and mount["type"] == "volume" else source
        mounts.append(":".join(filter(None, [source, mount["target"], "ro" if mount.get("read_only") else ""])))
    devices = service.get("deploy", {}).get("resources", {}).get("reservations", {}).get("devices", [{}])
    pairs = {
        "image": (launch.image, service["image"]),
        "mounts": (sorted(run.values("--volume") + run.values("--tmpfs")), sorted(mounts)),
        "targets": (set(launch.server.container.mounts), {mount["target"] for mount in service.get("volumes", [])}),
        "user": ("".join(run.values("--user")), service.get("user", "")),
        "read_only": ("--read-only" in launch.recipe.launch, service.get("read_only", False)),
        "device_ids": (run.gpu_names, ",".join(devices[0].get("device_ids", []))),
    }
    return [f"{name}: {ours} for {theirs}" for name, (ours, theirs) in pairs.items() if ours != theirs]


def judge_compose(seed, root):
    if not COMPOSE.exists():
        unavailable(f"docker-compose is not installed: `make {COMPOSE.relative_to(ROOT)}` says why")
    project, name = generated_compose.Project(seed), generated_compose.SERVICE
    folder = root / project.folder
    callers = generated_compose.CALLERS | {"HOME": str(root), "DOCKER_HOST": f"unix://{root}/no-daemon"}
    write(folder, project.files)
    launch = read(folder / "compose.yml", callers, name)
    if isinstance(launch, BadInput):
        return "refused", [str(launch)]
    write(folder, project.hidden)
    command = [COMPOSE, "--profile=gpu", "config", "--format=json"]
    done = subprocess.run(command, cwd=folder, env=callers, capture_output=True, text=True)
    if done.returncode:
        is_disclaimed = project.hidden and launch.open_questions
        return "refused" if is_disclaimed else "misread", [f"compose rejects it: {done.stderr[-300:]}"]
    config = json.loads(done.stdout.replace("$$", "$"))  # it prints a file that it could read again
    service = config["services"][name]
    variables = {name: value for name, value in service.get("environment", {}).items() if value is not None}
    command = [*(service.get("entrypoint") or ["vllm", "serve"]), *service["command"]]
    ((words, variables),) = recorded(root, command, folder, variables)
    found = [
        *differences(launch, {}, words[2:], variables),
        *storage_differences(launch, service, config.get("volumes")),
    ]
    return "misread" if found else "read", found


if __name__ == "__main__":
    kind, first, last = sys.argv[1:]
    counts = Counter()
    for seed in range(int(first), int(last)):
        with tempfile.TemporaryDirectory() as root:
            answer, details = (judge_script if kind == "scripts" else judge_compose)(seed, Path(root))
        counts[answer] += 1
        if answer != "read":
            print(seed, answer, *details)
    print(dict(counts))
