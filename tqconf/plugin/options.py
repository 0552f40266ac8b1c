"""The options, and what they come to: one subject, on one device, with the servers that it will be asked for."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from tqconf.floors import Floors
from tqconf.outcomes import BadInput, HarnessError
from tqconf.plugin.state import Run
from tqconf.recipes.loading import load_recipe
from tqconf.recipes.recipe import Recipe
from tqconf.report.baseline import Baseline
from tqconf.report.expectations import load_baseline
from tqconf.report.files import report_file
from tqconf.selection import parse_selection
from tqconf.serving import running
from tqconf.serving.pool import DEFAULT_SECONDS
from tqconf.serving.setups import Setup, built_in
from tqconf.subjects.ggml import has_cuda
from tqconf.target import DEFAULT_ARCH, Target, can_be_emulated, check_ready, choose_cards, choose_subject, is_ggml


def add_options(parser: pytest.Parser) -> None:
    add = parser.getgroup("tqconf", "TurboQuant conformance").addoption
    add("--tq-subject", default="auto", metavar="auto|reference|vllm|ggml:DIR|module:Class", help="what to test")
    add("--tq-device", default="auto", metavar="auto|cpu|cuda:N", help="where; cpu emulates the target architecture")
    add("--tq-report", metavar="DIR", help="write report.json, report.md, report.html and server logs here")
    add("--tq-baseline", metavar="FILE", help="a report.json or an expectations file: fail only on what got worse")
    add("--tq-seed", type=int, default=0, metavar="N", help="seed of all generated inputs")
    add("--tq-recipe", metavar="FILE_OR_NAME", help="launch and test this server")
    add("--tq-canary", action="store_true", help="run the recipe on a canary, in place of its model")
    add("--tq-server", metavar="URL", help="test a running server; its key goes in TQCONF_API_KEY")
    add("--tq-control", metavar="URL", help="a running server with the same model and an unquantized cache")
    add("--tq-may-crash", action="store_true", help="also run the cases that can crash a faulty running server")
    add("--tq-floors", metavar="FILE", help="this runner's own floors, from `tqconf calibrate`")
    add(
        "--tq-timeout",
        type=float,
        default=DEFAULT_SECONDS,
        metavar="SECONDS",
        help="a server that is silent for longer hangs",
    )


def path_option(config: pytest.Config, name: str) -> Path | None:
    option = config.getoption(name)
    return config.invocation_params.dir / Path(option).expanduser() if option else None


class Request:
    """What the options ask for. Making one reads the user's files, and touches no card or server."""

    def __init__(self, config: pytest.Config) -> None:
        self._config, option = config, config.option
        self._check_combination()
        self.selection = parse_selection(option.markexpr)
        self.recipe: Recipe | None = (
            load_recipe(option.tq_recipe, on_canary=option.tq_canary) if option.tq_recipe else None
        )
        self.floors = Floors.load(path_option(config, "tq_floors"), self.selection.arch)
        self.baseline = self._baseline()
        if option.tq_server or (self.recipe and self.recipe.launch):
            self.subject = "server"
        else:
            self.subject = "vllm" if self.recipe else choose_subject(option.tq_subject, self.selection.arch)
        if not can_be_emulated(self.subject) and self.selection.arch and option.tq_device == "cpu":
            what = "ggml" if is_ggml(self.subject) else "a server"
            raise BadInput(f"{what} cannot be emulated: drop either the architecture marker or --tq-device=cpu")
        self._cpu_build = is_ggml(self.subject) and not has_cuda(self.subject)

    def _check_combination(self) -> None:
        option = self._config.option
        if option.tq_server and option.tq_recipe:
            raise BadInput("give either --tq-server or --tq-recipe")
        if (option.tq_server or option.tq_recipe) and option.tq_subject not in ("auto", "vllm"):
            raise BadInput(f"--tq-subject={option.tq_subject} is another subject than the server")
        if option.tq_control and not option.tq_server:
            raise BadInput("--tq-control goes with --tq-server")
        if option.tq_canary and not option.tq_recipe:
            raise BadInput("--tq-canary goes with --tq-recipe")
        if not option.tq_timeout > 0:
            raise BadInput("--tq-timeout must be more than 0 seconds")

    def _baseline(self) -> Baseline | None:
        path, folder = path_option(self._config, "tq_baseline"), path_option(self._config, "tq_report")
        if path and folder and report_file(path).resolve() == (folder / "report.json").resolve():
            raise BadInput(f"--tq-report would overwrite the baseline {path}: copy it elsewhere first")
        return load_baseline(path) if path else None

    def prepare(self) -> Run:
        """Find the card or the server. A HarnessError says why nothing can run."""
        option, arch = self._config.option, self.selection.arch
        if self._cpu_build and (arch or option.tq_device not in ("auto", "cpu")):
            raise HarnessError("this build of ggml has no CUDA backend, so it cannot be tested on a card")
        try:
            cards = [] if option.tq_server or self._cpu_build else choose_cards(option.tq_device, arch)
        except HarnessError:
            if not option.collectonly:
                raise
            cards = []
        target = Target(self.subject, arch or (cards[0].arch if cards else DEFAULT_ARCH), cards[0] if cards else None)
        if not option.collectonly:
            cards = check_ready(target, cards, processes=getattr(option, "numprocesses", None) or 1)
            target = replace(target, card=cards[0] if cards else None)
        if option.tq_server:
            setups = [
                running.probe(option.tq_server, option.tq_control, option.tq_timeout, may_crash=option.tq_may_crash)
            ]
        else:
            setups = [Setup.of(self.recipe)] if self.recipe else built_in(serving=self.subject == "vllm")
        if self.recipe and self.subject == "vllm":  # so that all three layers test the build as the recipe sets it up
            os.environ.update({name: value for name, value in self.recipe.environment if "VISIBLE_DEVICES" not in name})
        floors = replace(self.floors, arch=f"sm{target.arch}")
        return Run(target, self.selection, cards, setups, floors, self.baseline)
