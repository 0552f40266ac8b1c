"""The `tqconf` command. Each subcommand is the `main` of the module of its name, imported only when it is chosen."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from tqconf import __version__
from tqconf.text.output import redact_terminal

_TAKE_PYTEST_OPTIONS = ("check", "calibrate", "bundle", "repro", "matrix", "bisect")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tqconf", description="Does this build serve TurboQuant right, and fast enough?")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        epilog = "Options after -- go to `tqconf run`, as in: -- -m sm120" if name in _TAKE_PYTEST_OPTIONS else None
        if name == "check":
            epilog = f"{epilog} --tq-device=cpu --tq-gpu-memory=GIB --tq-model-config=FILE --tq-report=DIR"
        return commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)

    command("run", "run the conformance cases; takes every pytest option, as in: tqconf run -m sm120")

    add = command("check", "say whether one deployment is safe on this build, and if not, what to change").add_argument
    add("file", metavar="FILE", help="a command, script, compose file, manifest, config file or server's log")
    add("--service", metavar="NAME", help="which server of the file, if it has several")

    add = command("doctor", "check this runner, and a recipe, without starting anything").add_argument
    add("recipe", nargs="?", metavar="RECIPE")
    add("--service", metavar="NAME", help="which server of the file, if it has several")

    add = command("baseline", "write or update an expectations file from a report").add_argument
    add("report", type=Path, metavar="REPORT")
    add("-o", "--output", type=Path, default=Path("expectations.toml"), metavar="FILE", help="default: %(default)s")

    add = command("calibrate", "record this runner's own speed floors").add_argument
    add("-o", "--output", type=Path, default=Path("floors.toml"), metavar="FILE", help="default: %(default)s")

    add = command("bundle", "run the gate, and pack its report and this GPU's floors for the maintainers").add_argument
    add("-o", "--output", type=Path, default=Path("tqconf-bundle"), metavar="DIR", help="default: %(default)s")

    add = command("compare", "say whether one report is better or worse than another").add_argument
    add("old", type=Path, metavar="OLD")
    add("new", type=Path, metavar="NEW")

    add = command("matrix", "test several builds, and print one table of fault by build").add_argument
    add("builds", nargs="+", metavar="BUILD", help="a vLLM version, a wheel, a venv, or a nightly's commit")
    add("--patch", type=Path, metavar="FILE", help="also test each build with this diff applied")
    add("-o", "--output", type=Path, default=Path("matrix"), metavar="DIR", help="for reports; default: %(default)s")

    add = command("bisect", "find the build or the commit that brought a fault in, or fixed it").add_argument
    add("what", metavar="SLUG_OR_CASE")
    add("builds", nargs="*", metavar="BUILD", help="as for matrix, oldest first")
    add("--git", nargs=3, metavar=("CHECKOUT", "GOOD", "BAD"), help="search these commits, in place of builds")
    add("--libraries", metavar="BUILD|nightly|compile", help="the compiled part for --git; default: the installed vLLM")
    add("-o", "--output", type=Path, metavar="DIR", help="for reports; default: in ~/.cache/tqconf")

    add = command("diagnose", "find the root cause in a server's log").add_argument
    add("log", nargs="?", default="-", metavar="LOG", help="default: standard input")
    add("--json", action="store_true")

    add = command("repro", "run the smallest case for a fault, and print a bug report").add_argument
    add("what", metavar="SLUG_OR_CASE")
    add("--script", type=Path, metavar="FILE", help="run nothing, and write a test of the fault that needs only vLLM")

    add = command("isolate", "find which settings of a recipe fail together, and the fastest that work").add_argument
    add("recipe", metavar="RECIPE")
    add("--service", metavar="NAME", help="which server of the file, if it has several")
    add("--tq-model-config", type=Path, metavar="FILE", help="the model's config.json, if it cannot be found")
    add("--device", default="auto", metavar="auto|cpu|cuda:N")
    add("--logs", type=Path, default=Path("isolate-logs"), metavar="DIR", help="default: %(default)s")

    add = command("canary", "write a canary model, to serve it yourself").add_argument
    add("folder", type=Path, metavar="DIR")
    add(
        "--kind",
        choices=["dense", "hybrid", "gemma4", "nemotron-h"],
        default="dense",
        help="dense by default; each also comes as GGUF",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    redact_terminal()
    if argv[:1] == ["run"]:  # every argument after it is pytest's
        return int(import_module("tqconf.runner.runs").run(argv[1:]))
    parser = _parser()
    split = argv.index("--") if "--" in argv else len(argv)
    options, unknown = parser.parse_known_args(argv[:split])
    options.pytest = [*unknown, *argv[split + 1 :]]
    is_stray = unknown and options.command in ("matrix", "bisect")  # an option's value would be taken for a build
    if is_stray or (options.pytest and options.command not in _TAKE_PYTEST_OPTIONS):
        parser.error(f"unrecognized arguments: {' '.join(unknown or options.pytest)}; see tqconf {options.command} -h")

    from tqconf.cli.exit_codes import exit_code_of

    return exit_code_of(lambda: import_module(f"tqconf.cli.{options.command}").main(options))
