"""The `tqconf` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib import metadata


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    if argv[:1] == ["run"]:  # every argument after it is pytest's
        from tqconf.cli.run import run

        return run(argv[1:])
    parser = argparse.ArgumentParser(
        prog="tqconf", description="Does this build serve TurboQuant correctly, and fast enough?"
    )
    parser.add_argument("--version", action="version", version=metadata.version("turboquant-conformance"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("run", help="run the conformance cases; takes every pytest option, as in: tqconf run -m sm120")
    parser.parse_args(argv)
    return 0
