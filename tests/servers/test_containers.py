"""Servers in containers. No real engine runs: scripted_engine.py holds the arguments to the documented options."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests import scripted_gpus
from tests.recipes.test_recipes import load
from tests.scripted_gpus import RTX_3090, uuid_of
from tqconf.machine.environment import USER_ENVIRONMENT
from tqconf.machine.gpus import all_gpus
from tqconf.servers.launcher import Launcher
from tqconf.servers.process import ServerProcess

SERVER = "vllm/vllm-openai:v0.35.0 m --kv-cache-dtype turboquant_k8v4"


@pytest.fixture(autouse=True)
def containers(tmp_path, monkeypatch):
    """Put the scripted programs, and no others, on the PATH. Return the folder that has a file for each container."""
    source = Path(__file__).with_name("scripted_engine.py").read_text()
    for name in ("docker", "podman", "sudo"):
        (tmp_path / name).write_text(f"#!{sys.executable} -S\n{source}")
        (tmp_path / name).chmod(0o755)
    (folder := tmp_path / "containers").mkdir()
    scripted_gpus.install(monkeypatch, [RTX_3090] * 3, PATH=str(tmp_path), SCRIPTED_CONTAINERS=str(folder))
    return folder


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.02)
    pytest.fail("it did not happen within a minute")


@contextmanager
def started(containers, text, index=2):
    """Start a recipe on one of three GPUs, yield what its container was given, and see that it is removed."""
    launcher = Launcher(None if index is None else all_gpus()[index])
    process = ServerProcess(launcher.command(load(containers.parent, text), 1234), containers.parent / "log")
    try:
        wait_until(lambda: any(containers.iterdir()) or not process.alive)
        assert process.alive, process.log.read_text()
        yield json.loads(next(containers.iterdir()).read_text())
    finally:
        process.stop()
    assert list(containers.iterdir()) == []


@pytest.mark.parametrize(
    "text",
    [
        f"docker run -itd --name mine --restart always --gpus all -p 8000:8000 {SERVER}",
        f"docker container run -ti -dp8000:8000 --detach=true --net=mine --gpus=2 -eCUDA_VISIBLE_DEVICES=1 {SERVER}",
        f"docker run --runtime nvidia -e NVIDIA_VISIBLE_DEVICES=all --device nvidia.com/gpu=all {SERVER}",
        f"podman run -dit --gpus all {SERVER}",
        f"sudo podman run --device=nvidia.com/gpu=all {SERVER}",
        f"sudo -u root docker run -d {SERVER}",
        "model: m\nlaunch: sudo docker run -dit --gpus all vllm/vllm-openai:v0.35.0",
        "services:\n  llm:\n    image: vllm/vllm-openai\n    command: m\n    environment: [NVIDIA_VISIBLE_DEVICES=all]",
    ],
)
def test_container_has_the_chosen_gpu_and_its_lock_is_reached_and_is_removed(containers, text):
    lock = all_gpus()[2].lock_file()

    with started(containers, text) as container:
        assert container["gpus"] == [uuid_of(2)]
        assert container["env"]["CUDA_VISIBLE_DEVICES"] == "0", "it is the only GPU in there"
        assert "NVIDIA_VISIBLE_DEVICES" not in container["env"]
        assert container["volume"] == [f"{lock}:{lock}:ro"]
        assert (container["network"], container["detach"], container["as_root"]) == (["host"], False, "sudo" in text)
        assert container["arguments"][-4:] == ["--host", "127.0.0.1", "--port", "1234"]


@pytest.mark.parametrize(
    ("text", "index", "gpus", "visible"),
    [
        (f"docker run --gpus all {SERVER} -pp 2", 2, [0, 2], "0,1"),
        (f"podman run --privileged {SERVER} -dp 2", 2, [0, 2], "0,2"),
        (f"docker run --gpus '\"device=1,2\"' -e CUDA_VISIBLE_DEVICES=1,0 {SERVER} -tp 2", 2, [2, 1], "1,0"),
        ("docker run --gpus all llama.cpp:server -m m.gguf", 1, [1], uuid_of(1)),
        (f"docker run --gpus all {SERVER}", None, [], ""),
    ],
)
def test_gpus_are_named_as_the_container_knows_them(containers, text, index, gpus, visible):
    with started(containers, text, index) as container:
        assert container["gpus"] == [uuid_of(index) for index in gpus]
        assert container["env"]["CUDA_VISIBLE_DEVICES"] == visible


def test_variables_get_through_sudo_and_no_secret_is_in_the_command(containers):
    text = "model: m\nenvironment: {HF_TOKEN: PLANTED-40}\nlaunch: sudo docker run -e VLLM_API_KEY=k vllm/vllm-openai"

    with started(containers, text) as container:
        assert container["env"]["HF_TOKEN"] == "PLANTED-40"
        assert "VLLM_API_KEY" not in container["env"]
    assert "PLANTED" not in " ".join(Launcher(None).command(load(containers.parent, text), 1).words)


def test_canary_is_mounted_and_the_words_after_the_image_are_not_taken_for_options(containers):
    text = "A=1 C=3 docker run -e A -dite B=2 --entrypoint python3 vllm/vllm-openai -i -m"

    with started(containers, f"{text} vllm.entrypoints.openai.api_server --model dense-canary", None) as container:
        *program, folder = container["arguments"][:5]
        assert program == ["-i", "-m", "vllm.entrypoints.openai.api_server", "--model"]
        assert container["volume"] == [f"{folder}:{folder}:ro"]
        assert [container["env"].get(name) for name in "ABC"] == ["1", "2", None]


def test_relative_paths_start_at_the_recipes_folder(containers):
    folder = containers.parent
    options = "--env-file .env -itv ./models:/m -v cache:/c --mount type=bind,src=./a,dst=/a"

    with started(containers, f"docker run {options} {SERVER}", None) as container:
        assert container["env_file"] == f"{folder}/.env"
        assert container["volume"] == [f"{folder}/./models:/m", "cache:/c"]
        assert container["mount"] == f"type=bind,src={folder}/./a,dst=/a"


def test_signal_does_not_stop_the_removal(containers):
    with started(containers, "model: m\nlaunch: docker run cancelled", None) as container:
        assert container["image"] == "cancelled"


def test_container_is_removed_when_its_client_fails(containers):
    command = Launcher(None).command(load(containers.parent, "model: m\nlaunch: sudo podman run crashes"), 1)

    process = ServerProcess(command, containers.parent / "log")
    wait_until(lambda: not process.alive)
    process.stop()

    assert "lost the connection" in process.log.read_text()
    assert list(containers.iterdir()) == []


def test_container_is_removed_when_the_suite_is_killed(containers):
    command = Launcher(None).command(load(containers.parent, f"sudo docker run -itd {SERVER}"), 1)
    program = (
        "import pathlib, signal; from tqconf.servers.process import Command, ServerProcess\n"
        f"server = ServerProcess({command!r}, pathlib.Path({str(containers.parent / 'log')!r})); signal.pause()"
    )

    with subprocess.Popen([sys.executable, "-c", program], env=USER_ENVIRONMENT) as suite:
        try:
            wait_until(lambda: any(containers.iterdir()))
        finally:
            os.kill(suite.pid, signal.SIGKILL)

    wait_until(lambda: not any(containers.iterdir()))
