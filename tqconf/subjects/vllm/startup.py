"""Bring this process to the state of a vLLM worker, by the steps of `vllm serve`.

A server loads its plugins twice. The API server does so while it builds its argument parser, with much of vLLM already
imported. It then spawns the engine core, which inherits its command line and its environment, imports the files as the
plugins left them, and loads the plugins again before it imports the worker. Here a child process stands for the API
server, and this process for the engine core.
"""

import fcntl
import hashlib
import json
import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tqconf.machine.worker import WorkerDied, WorkerProcess
from tqconf.outcomes.errors import HarnessError
from tqconf.paths import CACHE
from tqconf.spec.models import model_config
from tqconf.spec.target import Target
from tqconf.subjects import prepare_process
from tqconf.subjects.vllm.genesis import Patch
from tqconf.subjects.vllm.plugins import PluginReport, foreign_plugins, watching

# What each process has imported by the time that it loads the plugins.
_API_SERVER_IMPORTS = ("vllm.entrypoints.cli.main", "vllm.entrypoints.cli.serve")
_ENGINE_CORE_IMPORTS = ("vllm.entrypoints.cli.main", "vllm.v1.engine.core")
_MOST_STARTS = 4

# Without a recipe, one command line has to stand for all cases. It asks for speculation: a patch that waits for that
# flag is what the speculating cases judge, and a server that has the flag runs plain steps too.
_DEFAULT_MODEL = "qwen3.6-27b"
_DEFAULT_FOLDER = CACHE / "plugins" / _DEFAULT_MODEL
_DEFAULT_ARGUMENTS = (
    str(_DEFAULT_FOLDER),
    "--kv-cache-dtype",
    "turboquant_4bit_nc",
    "--speculative-config",
    '{"method":"mtp","num_speculative_tokens":3}',
)


@dataclass
class _ApiServer:
    """What an API server leaves behind, besides files."""

    report: PluginReport = field(default_factory=PluginReport)
    environment: dict[str, str] = field(default_factory=dict)  # the variables that its plugins set

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "_ApiServer":
        report = PluginReport(**fields["report"])
        report.patches = [Patch(*patch) for patch in report.patches]
        return cls(report, fields["environment"])


def command_line(target: Target) -> list[str]:
    """Return the `sys.argv` of the server that the target stands for."""
    return [str(Path(sys.executable).with_name("vllm")), "serve", *(target.server_arguments or _DEFAULT_ARGUMENTS)]


def _write_default_model() -> None:
    """Give the default command line's model its config, so that a plugin can read it without a download."""
    _DEFAULT_FOLDER.mkdir(parents=True, exist_ok=True)
    draft = _DEFAULT_FOLDER / f"config.{os.getpid()}"
    draft.write_text(json.dumps(model_config(_DEFAULT_MODEL)))
    draft.replace(_DEFAULT_FOLDER / "config.json")


def _find_package() -> Path:
    spec = find_spec("vllm")
    if spec is None or spec.origin is None:
        raise HarnessError(f"vllm is not installed for {sys.executable}")
    return Path(spec.origin).parent


@contextmanager
def _locked(package: Path, mode: int) -> Iterator[None]:
    """Lock the package's folder: exclusively while plugins may write to it, and shared to import from it."""
    folder = os.open(package, os.O_RDONLY)
    try:
        fcntl.flock(folder, mode)
        yield
    finally:
        fcntl.flock(folder, fcntl.LOCK_UN)  # a process that a plugin forked would keep the lock past `close`
        os.close(folder)


def _digest_of_sources(package: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        with suppress(OSError):
            digest.update(bytes(path) + path.read_bytes())
    return digest.hexdigest()


def _import_vllm(target: Target, modules: tuple[str, ...] = ()) -> None:
    if target.gpu is None:
        from tqconf.subjects.vllm.platform import emulate_gpu

        emulate_gpu(target.arch, target.memory_bytes)
    for module in modules:
        if find_spec(module):
            import_module(module)


def _load_plugins() -> None:
    import_module("vllm.plugins").load_general_plugins()


def _be_api_server(target: Target) -> _ApiServer:
    """Do an API server's start as far as its plugins. This runs in a child process."""
    sys.argv = command_line(target)
    prepare_process(target, compile_only=False)
    server = _ApiServer()
    with watching(server.report):
        _import_vllm(target, _API_SERVER_IMPORTS)
        before = dict(os.environ)
        _load_plugins()
        server.environment = {name: value for name, value in os.environ.items() if before.get(name) != value}
    return server


def _start_api_server(target: Target) -> _ApiServer:
    with closing(WorkerProcess()) as process:
        try:
            return process.call(_be_api_server, target)
        except WorkerDied as died:
            server = _ApiServer()
            server.report.stop("(unknown)", f"the end of the process that loads the plugins, which {died.death}")
            return server


def _settle(target: Target, package: Path) -> _ApiServer:
    """Start API servers until one leaves vLLM's files as it found them, and return that one.

    One patch may fit only after another, so a single start does not always bring a fresh install to its lasting state.
    """
    after = _digest_of_sources(package)
    for _ in range(_MOST_STARTS):
        before = after
        server = _start_api_server(target)
        after = _digest_of_sources(package)
        if server.report.fatal or after == before:
            return server
    reason = f"vLLM's files still changed at start {_MOST_STARTS}, so the next run may differ from this one"
    server.report.patches.append(Patch("(unknown)", "failed", reason))
    return server


def _settle_once(target: Target, package: Path) -> _ApiServer:
    """Settle the files, unless another process of this `-n` run has: then return what that one found."""
    run = os.environ.get("PYTEST_XDIST_TESTRUNUID")
    if run is None:
        return _settle(target, package)
    note = CACHE / "plugins" / hashlib.sha256(repr((package, target)).encode()).hexdigest()
    with suppress(OSError, ValueError, KeyError):
        return _ApiServer.from_dict(json.loads(note.read_text())[run])
    server = _settle(target, package)
    note.touch(mode=0o600)
    note.write_text(json.dumps({run: asdict(server)}))
    return server


def start_like_a_server(target: Target) -> PluginReport:
    """Import vLLM and load its plugins, and return what became of them.

    `sys.argv` stays the server's, since patched code may read it at any time.
    """
    sys.argv = command_line(target)
    report = PluginReport()
    if not foreign_plugins():
        with watching(report):
            _import_vllm(target)
            _load_plugins()
        return report

    package = _find_package()
    _write_default_model()
    with _locked(package, fcntl.LOCK_EX):
        api_server = _settle_once(target, package)
    if api_server.report.fatal:
        return api_server.report
    os.environ.update(api_server.environment)
    with watching(report):
        with _locked(package, fcntl.LOCK_SH):
            _import_vllm(target, _ENGINE_CORE_IMPORTS)
        with _locked(package, fcntl.LOCK_EX):
            _load_plugins()
    report.add_failures_of(api_server.report)
    return report
