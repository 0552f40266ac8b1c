"""The `tqconf` command. Each subcommand is the `main` of the module of its name, imported only when it is chosen."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from tqconf import __version__
from tqconf.text.output import redact_terminal

_TAKE_PYTEST_OPTIONS = ("check", "calibrate", "bundle", "repro", "matrix", "bisect")
_COMMANDS_BY_JOB = {
    "Deploy a server": {
        "check": "say whether one deployment is safe on this build, and if not, what to change",
        "doctor": "check this machine, and a launch file, without starting a server",
    },
    "Gate merges": {
        "run": "run the conformance cases; takes every pytest option, as in: tqconf run -m sm120",
        "baseline": "record a report's failures as known, so that only new ones fail",
        "calibrate": "record this machine's speeds as floors",
    },
    "Compare builds": {
        "compare": "say whether one report is better or worse than another",
        "matrix": "test several builds, and print which has which fault",
        "bisect": "find the build or the commit that brought a fault in, or fixed it",
    },
    "Report a bug": {
        "diagnose": "find the root cause in a server's log",
        "isolate": "find which settings of a launch file fail together, and the fastest that work",
        "repro": "run the smallest case for a fault, and print a bug report",
        "patch": "print a diff that mends known faults in the installed vLLM",
        "canary": "write a small model whose right answers are known, to serve it yourself",
        "bundle": "run the gate, and pack its report and this GPU's speeds for the suite's maintainers",
    },
}


def _overview() -> str:
    paragraphs = [
        "\n".join([f"{job}:", *(f"  {name:<10} {summary}" for name, summary in commands.items())])
        for job, commands in _COMMANDS_BY_JOB.items()
    ]
    return "\n\n".join(["Does this build serve TurboQuant correctly, and fast enough?", *paragraphs])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "tqconf",
        usage="tqconf COMMAND [ARGUMENTS]",
        description=_overview(),
        epilog="For a command's arguments: tqconf COMMAND --help",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(
        prog="tqconf", dest="command", required=True, metavar="COMMAND", help=argparse.SUPPRESS
    )
    summaries = {name: summary for job in _COMMANDS_BY_JOB.values() for name, summary in job.items()}

    def command(name: str) -> argparse.ArgumentParser:
        epilog = "Options after -- go to `tqconf run`, as in: -- -m sm120" if name in _TAKE_PYTEST_OPTIONS else None
        if name == "check":
            epilog = f"{epilog} --tq-device=cpu --tq-gpu-memory=GIB --tq-model-config=FILE --tq-report=DIR"
        added = commands.add_parser(name, description=summaries[name], epilog=epilog, allow_abbrev=False)
        if name in ("check", "doctor", "isolate"):
            added.add_argument(
                "--tq-set", action="append", default=[], metavar="NAME=VALUE", help="a value that the file cannot give"
            )
        return added

    command("run")

    add = command("check").add_argument
    add("file", metavar="FILE", help="a command, script, compose file, manifest, config file or server's log")
    add("--compare", action="store_true", help="also set the types of cache side by side, and recommend one")
    add("--all-changes", action="store_true", help="after UNSAFE, verify each change that may help, not only the best")
    add("--service", metavar="NAME", help="which server of the file, if it has several")

    add = command("doctor").add_argument
    add("recipe", nargs="?", metavar="RECIPE")
    add("--service", metavar="NAME", help="which server of the file, if it has several")

    add = command("baseline").add_argument
    add("report", type=Path, metavar="REPORT")
    add("-o", "--output", type=Path, default=Path("expectations.toml"), metavar="FILE", help="default: %(default)s")

    add = command("calibrate").add_argument
    add("-o", "--output", type=Path, default=Path("floors.toml"), metavar="FILE", help="default: %(default)s")

    add = command("bundle").add_argument
    add("-o", "--output", type=Path, default=Path("tqconf-bundle"), metavar="DIR", help="default: %(default)s")

    add = command("compare").add_argument
    add("old", type=Path, metavar="OLD")
    add("new", type=Path, metavar="NEW")

    add = command("matrix").add_argument
    add("builds", nargs="+", metavar="BUILD", help="a vLLM version, a wheel, a venv, or a nightly's commit")
    add("--patch", type=Path, metavar="FILE", help="also test each build with this diff applied")
    add("-o", "--output", type=Path, default=Path("matrix"), metavar="DIR", help="for reports; default: %(default)s")

    add = command("bisect").add_argument
    add("what", metavar="SLUG_OR_CASE")
    add("builds", nargs="*", metavar="BUILD", help="as for matrix, oldest first")
    add("--git", nargs=3, metavar=("CHECKOUT", "GOOD", "BAD"), help="search these commits, in place of builds")
    add("--libraries", metavar="BUILD|nightly|compile", help="the compiled part for --git; default: the installed vLLM")
    add("-o", "--output", type=Path, metavar="DIR", help="for reports; default: in ~/.cache/tqconf")

    add = command("diagnose").add_argument
    add("log", nargs="?", default="-", metavar="LOG", help="default: standard input")
    add("--json", action="store_true")

    add = command("repro").add_argument
    add("what", metavar="SLUG_OR_CASE", help="a fault's name, a case's id, or a file from a report's traffic/")
    add("--script", type=Path, metavar="FILE", help="run nothing, and write a test of the fault that needs only vLLM")
    add("--launch-file", metavar="FILE", help="quote the server's command from this file, in any format of `check`")
    add("--service", metavar="NAME", help="which server of the file, if it has several")

    add = command("patch").add_argument
    add("faults", nargs="*", metavar="FAULT", help="default: every fault that has a patch")

    add = command("isolate").add_argument
    add("recipe", metavar="RECIPE")
    add("--service", metavar="NAME", help="which server of the file, if it has several")
    add("--tq-model-config", type=Path, metavar="FILE", help="the model's config.json, if it cannot be found")
    add("--device", default="auto", metavar="auto|cpu|cuda:N")
    add("--logs", type=Path, default=Path("isolate-logs"), metavar="DIR", help="default: %(default)s")

    add = command("canary").add_argument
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
    options.command_line = ["tqconf", *argv]
    options.pytest = [*unknown, *argv[split + 1 :]]
    is_stray = unknown and options.command in ("matrix", "bisect")  # an option's value would be taken for a build
    if is_stray or (options.pytest and options.command not in _TAKE_PYTEST_OPTIONS):
        parser.error(f"unrecognized arguments: {' '.join(unknown or options.pytest)}; see tqconf {options.command} -h")

    from tqconf.cli.exit_codes import exit_code_of

    return exit_code_of(lambda: import_module(f"tqconf.cli.{options.command}").main(options))
