"""The options, and what they come to: one subject, on one device, with the servers that it will be asked for."""

import math
import os
import tempfile
from argparse import SUPPRESS
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest

from tqconf.e2e.built_in import built_in_servers, built_in_without_a_gpu
from tqconf.machine.gpus import GIB, Gpu, choose_gpus, gpus_with_room
from tqconf.outcomes.errors import HarnessError
from tqconf.plugin.launch_file import LaunchFile
from tqconf.plugin.ordering import runs_alone
from tqconf.plugin.selection import parse_selection
from tqconf.plugin.settling import Settled
from tqconf.plugin.state import Run
from tqconf.quality.passages import load_text
from tqconf.recipes.hami import memory_limits
from tqconf.recipes.variants import UNCHANGED, applied, variant_named
from tqconf.report.baseline import Baseline
from tqconf.report.expectations import load_baseline
from tqconf.report.files import report_file
from tqconf.servers import remote
from tqconf.servers.engines.base import Recipe
from tqconf.servers.placement import device_for
from tqconf.servers.pool import DEFAULT_SECONDS
from tqconf.servers.server_spec import GIVEN, ServerSpec
from tqconf.spec.architectures import DEFAULT_ARCH, architecture
from tqconf.spec.floors import UNKNOWN_GPU, Floors, read_floors
from tqconf.spec.needs import Need
from tqconf.spec.target import Target, kind_of
from tqconf.subjects.first_calls import check_kernel_libraries
from tqconf.subjects.ggml import is_cpu_build
from tqconf.text.bad_input import BadInput
from tqconf.traffic.schedule import SavedFailure


def add_options(parser: pytest.Parser) -> None:
    add = parser.getgroup("tqconf", "TurboQuant conformance").addoption
    add("--tq-subject", default="auto", metavar="auto|reference|vllm|ggml:DIR|module:Class", help="what to test")
    add("--tq-device", default="auto", metavar="auto|cpu|cuda:N", help="where; cpu emulates the target architecture")
    add("--tq-report", metavar="DIR", help="write report.json, report.md, report.html and server logs here")
    add("--tq-baseline", metavar="FILE", help="a report.json or an expectations file: fail only on what got worse")
    add("--tq-seed", type=int, default=0, metavar="N", help="seed of all generated inputs")
    add("--tq-recipe", metavar="FILE_OR_NAME", help="launch and test this server")
    add("--tq-deployment", metavar="FILE", help="add the cases of `tqconf check` for this file's server")
    add("--tq-change", action="append", default=[], help=SUPPRESS)  # a variant to test in the file's place
    add("--tq-marked", action="append", default=[], help=SUPPRESS)  # how a command chooses its cases, beside -m
    add("--tq-model-config", metavar="FILE", help="the config.json of the file's model, if it cannot be found")
    add("--tq-gpu-memory", type=float, metavar="GIB", help="the deployment's GPU has this much, and not the target's")
    add("--tq-service", metavar="NAME", help="which server of the recipe's file, if it has several")
    add("--tq-set", action="append", default=[], metavar="NAME=VALUE", help="a value that the file cannot give")
    add("--tq-canary", action="store_true", help="run the recipe on a canary, in place of its model")
    add("--tq-server", metavar="URL", help="test a running server; its key goes in TQCONF_API_KEY")
    add("--tq-control", metavar="URL", help="a running server with the same model and an unquantized cache")
    add("--tq-may-crash", action="store_true", help="also run the cases that can crash a faulty running server")
    add("--tq-assume-quantized", action="store_true", help="let a server pass that cannot show its cache's type")
    add("--tq-traffic", type=float, default=0, metavar="MINUTES", help="keep each server under traffic for so long")
    add("--tq-replay", metavar="FILE", help="send this saved failure of traffic, in place of generated requests")
    add("--tq-text", metavar="FILE", help="measure a real model's quality on this text")
    add("--tq-floors", metavar="FILE", help="this runner's own floors, from `tqconf calibrate`")
    add(
        "--tq-timeout",
        type=float,
        default=DEFAULT_SECONDS,
        metavar="SECONDS",
        help="the limit for a case, or a silence",
    )
    add("--tq-boot-timeout", type=float, metavar="SECONDS", help="the limit for a server's boot, its download aside")


def path_option(config: pytest.Config, name: str) -> Path | None:
    option = config.getoption(name)
    return config.invocation_params.dir / Path(option).expanduser() if option else None


class RunOptions:
    """What the options ask for. Making one reads the user's files, and touches no GPU or server."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._option = option = config.option
        self._check_combination()
        self._processes: int = getattr(option, "numprocesses", None) or 1
        self.arch, self._slow = parse_selection(option.markexpr)
        self.file = LaunchFile.of(config, self.arch)
        self._variants = self._read_variants()
        self.recipe = next(iter(self._variants.values()), None)
        if self.recipe and self.file and self.file.inputs:
            self.recipe = self.file.inputs.on_canary(self.recipe, gpus=self.recipe.settings.gpus)
        self._own_floors = read_floors(path) if (path := path_option(config, "tq_floors")) else None
        self._text = load_text(path_option(config, "tq_text"))
        if path := path_option(config, "tq_replay"):
            SavedFailure.read(path)  # so that a bad file is refused before any server boots
        self._baseline = self._load_baseline()
        self.subject = self._choose_subject()
        self.kind = kind_of(self.subject)
        if self.arch and option.tq_device == "cpu" and not self.kind.uses_torch and not option.tq_deployment:
            raise BadInput(f"{self.subject} cannot be emulated: drop either the architecture marker or --tq-device=cpu")
        self._is_cpu_build = is_cpu_build(self.subject)

    def _read_variants(self) -> dict[str, Recipe]:
        """Return the user's recipe, or each change of it, by its name in case ids."""
        if self.file is None or self.file.why_cannot_run:
            return {}
        option, recipe = self._option, self.file.recipe
        variants = {name: applied(recipe, variant_named(recipe, name)) for name in option.tq_change}
        if len({variant.environment for variant in variants.values()}) > 1:
            raise BadInput("these changes set different environment variables, so test each in a run of its own")
        return variants or {GIVEN: recipe}

    def _choose_subject(self) -> str:
        option = self._option
        if option.tq_server or (self.file and self.file.recipe.launch):
            return "server"
        if option.tq_subject == "auto":  # a gate must not go green on the reference because vLLM is absent
            return "vllm" if self.file or self.arch or find_spec("vllm") else "reference"
        if not kind_of(option.tq_subject).adapter:
            raise BadInput("name a server with --tq-server or --tq-recipe")
        return str(option.tq_subject)

    def _check_combination(self) -> None:
        option = self._option
        has_file = option.tq_recipe or option.tq_deployment
        if option.tq_server and option.tq_recipe:
            raise BadInput("give either --tq-server or --tq-recipe")
        if option.tq_deployment and (option.tq_server or option.tq_recipe):
            raise BadInput("the deployment's file names the server already: drop --tq-server and --tq-recipe")
        if (option.tq_server or has_file) and option.tq_subject not in ("auto", "vllm"):
            raise BadInput(f"--tq-subject={option.tq_subject} cannot go with a server or a launch file: drop it")
        if option.tq_control and not option.tq_server:
            raise BadInput("--tq-control goes with --tq-server")
        if option.tq_text and (option.tq_canary or not (option.tq_control or has_file)):
            raise BadInput("--tq-text is for a real model: give --tq-recipe, or --tq-server and --tq-control")
        if option.tq_canary and not option.tq_recipe:
            raise BadInput("--tq-canary goes with --tq-recipe")
        if option.tq_set and not has_file:
            raise BadInput("--tq-set goes with --tq-recipe")
        if (option.tq_service or option.tq_model_config) and not has_file:
            raise BadInput(f"--tq-{'service' if option.tq_service else 'model-config'} goes with --tq-recipe")
        if option.tq_gpu_memory is not None and not (option.tq_deployment and 0 < option.tq_gpu_memory < 4096):
            raise BadInput("--tq-gpu-memory goes with `tqconf check`, and is a number of GiB, such as 24")
        if option.tq_assume_quantized and option.tq_deployment:
            raise BadInput("`tqconf check` has to see that the cache is quantized: drop --tq-assume-quantized")
        if option.tq_assume_quantized and not (option.tq_server or has_file):
            raise BadInput("--tq-assume-quantized goes with --tq-server or --tq-recipe")
        if "=" in option.keyword:
            raise BadInput("pytest's -k cannot hold '=': give the value alone, or a case's whole id as an argument")
        if not 0 <= option.tq_traffic < math.inf:
            raise BadInput("--tq-traffic is a number of minutes, such as 60")
        if not option.tq_timeout > 0:
            raise BadInput("--tq-timeout must be more than 0 seconds")
        if option.tq_boot_timeout is not None and not option.tq_boot_timeout > 0:
            raise BadInput("--tq-boot-timeout must be more than 0 seconds")

    def _load_baseline(self) -> Baseline | None:
        path = path_option(self._config, "tq_baseline")
        folder = path_option(self._config, "tq_report")
        if path and folder and report_file(path).resolve() == (folder / "report.json").resolve():
            raise BadInput(f"--tq-report would overwrite the baseline {path}: copy it elsewhere first")
        return load_baseline(path) if path else None

    def _find_gpus(self) -> list[Gpu]:
        option = self._option
        if self._is_cpu_build and (self.arch or option.tq_device not in ("auto", "cpu")):
            raise HarnessError("this build of ggml has no CUDA backend, so it cannot be tested on a GPU")
        if self._is_cpu_build or option.tq_server:
            return []
        try:
            gpus = choose_gpus(device_for(self.recipe, option.tq_device, self.arch), self.arch)
        except HarnessError:
            if option.collectonly:  # listing the cases needs no GPU
                return []
            raise
        return gpus if option.collectonly else gpus_with_room(gpus, self._processes)

    def _server_of(self, name: str, recipe: Recipe, gpus: list[Gpu]) -> ServerSpec:
        if self.file and self.file.inputs:
            recipe = self.file.inputs.on_canary(recipe, gpus=len(gpus))
        if not self._option.tq_change:
            return ServerSpec.of(recipe)
        return replace(ServerSpec.of(replace(recipe, name=name), name), control=None, explains_failures=False)

    def _find_servers(self, target: Target, gpus: list[Gpu]) -> list[ServerSpec]:
        option = self._option
        if option.tq_server:
            return [remote.probe(option.tq_server, option.tq_control, option.tq_timeout, may_crash=option.tq_may_crash)]
        if self.recipe:
            servers = [self._server_of(name, recipe, gpus) for name, recipe in self._variants.items()]
            return [server.without_a_gpu(target.arch) for server in servers] if target.emulated else servers
        real = Need.HTTP_SERVER in self.kind.meets
        servers = built_in_servers(real=real, gpu=target.gpu)
        return built_in_without_a_gpu(servers, target.arch) if real and target.emulated else servers

    def _memory_bytes(self, arch: int, gpus: list[Gpu]) -> int:
        """Return the memory of the GPU that the verdict is for."""
        if self._option.tq_gpu_memory:
            return int(self._option.tq_gpu_memory * GIB)
        limits = memory_limits(self.file.launch.variables) if self.file else {}
        whole = gpus[0].total_bytes if gpus else architecture(arch).memory_gib * GIB
        return min(filter(None, [whole, *limits.values()]))

    def prepare(self) -> Run:
        """Find the GPU or the server. Raise a HarnessError for what would make every case an error."""
        gpus = self._find_gpus()
        if self.kind.package and not find_spec(self.kind.package) and not self._option.collectonly:
            raise HarnessError(
                "vLLM is not installed in this environment.\n"
                "Install the suite beside vLLM, or test the built-in kernels with --tq-subject=reference"
            )
        if self.recipe and not self.recipe.launch:  # so that all three layers test the build as the recipe sets it up
            os.environ.update({name: value for name, value in self.recipe.environment if "VISIBLE_DEVICES" not in name})
        arch = self.arch or (gpus[0].arch if gpus else DEFAULT_ARCH)
        target = Target(self.subject, arch, gpus[0] if gpus else None, memory_bytes=self._memory_bytes(arch, gpus))
        if self.recipe:
            target = replace(target, server_arguments=tuple(next(iter(self._variants.values())).arguments))
        runs_cases = not (self._option.collectonly or self._option.setuponly)
        if runs_cases and self._option.tq_change in ([], [UNCHANGED]):  # a search has done this in its first run
            check_kernel_libraries(target)
        servers = self._find_servers(target, gpus)
        if self._own_floors:
            self._own_floors.check_applies(arch, gpus[0].name if gpus else UNKNOWN_GPU, [s.floor_name for s in servers])
        floors = Floors.of(self._own_floors, arch)
        run = Run(target, self._slow, gpus, servers, floors, self._baseline, self._option.tq_assume_quantized)
        if self.file and (inputs := self.file.inputs) and self.kind.adapter:
            variants = self._variants.items()
            run.deployments = [inputs.deployment(name, recipe, target) for name, recipe in variants]
        run.text = self._text
        if cache := getattr(self._config, "cache", None):
            run.failed_last = set(cache.get("cache/lastfailed", {}))
        run.has_deployment = bool(self._option.tq_deployment)
        run.only_marked = tuple(self._option.tq_marked)
        if self._option.tq_change or run.has_deployment:
            folder = tempfile.TemporaryDirectory(prefix="tqconf-settled-")
            self._config.add_cleanup(folder.cleanup)
            run.settled = Settled(Path(folder.name), by_any_served_failure=bool(self._option.tq_change))
        run.servers_that_run_alone = {server for server in servers if runs_alone(server, gpus, self._processes)}
        return run
