"""Ask a build which types its cache may have.

ggml's table also has types for weights and integers, and its CPU backend says yes to nearly all of them. The list that
users choose from is llama.cpp's, so its programs are asked first.
"""

import os
import re
import subprocess
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqconf.outcomes.errors import Violation
from tqconf.subjects.ggml.library import Type

PROGRAMS = ("llama-server", "llama-cli")
MOST_TYPES = 512
LARGEST_BLOCK = 4096  # in elements, and in bytes
HEAD_SIZE = 128


def allowed_values(help_text: str) -> list[str]:
    """Return the names that a `--help` allows for the keys' or the values' type. A long list takes several lines."""
    names = []
    for entry in re.split(r"\n(?=-)", help_text):
        found = re.search(r"allowed values:\s*((?:\w+,\s*)*\w+)", entry)
        if found and re.search(r"--cache-type-[kv](?![\w-])", entry.partition("\n")[0]):
            names += re.findall(r"\w+", found[1])
    return list(dict.fromkeys(names))


def _ask_program(folder: Path) -> tuple[str, list[str]] | None:
    """Return the first of the build's programs that lists cache types, and its list."""
    programs = folder.parent / "bin" if folder.name in ("lib", "lib64") else folder
    libraries = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    for name in PROGRAMS:
        with suppress(OSError, subprocess.TimeoutExpired):
            done = subprocess.run(
                [programs / name, "--help"],
                capture_output=True,
                text=True,
                errors="replace",
                env=os.environ | {"LD_LIBRARY_PATH": libraries},
                timeout=60,
            )
            if names := allowed_values(done.stdout):
                return name, names
    return None


def _read_table(call: Callable[..., Any]) -> dict[str, Type]:
    """Return ggml's types. No call tells how many there are: after the last comes nonsense, or an abort."""
    found: dict[str, Type] = {}
    with suppress(Violation):
        for id in range(MOST_TYPES):
            type = call("type_at", id)
            if not (0 <= type.block <= LARGEST_BLOCK and type.block_bytes <= LARGEST_BLOCK):
                break
            if type.block and type.block_bytes and re.fullmatch(r"\w+", type.name, re.ASCII):
                found.setdefault(type.name, type)
    return found


def _is_stored(call: Callable[..., Any], type: Type) -> bool:
    with suppress(Violation):  # if asking aborts, the type is left for cases to fail
        return bool(call("stores", type))
    return True


def find_cache_types(
    folder: Path, call: Callable[..., Any], always: Collection[str]
) -> tuple[dict[str, Type], dict[str, str]]:
    """Return the cache types by name, and facts for the report. Those of `always` count wherever ggml has them."""
    table = _read_table(call)
    if answer := _ask_program(folder):
        program, names = answer
        source = f"{program} --help"
        left_out = [name for name in names if name not in table]
        why = "ggml has no type of that name"
    else:
        source = "ggml's backend, since no program of the build lists them"
        usable = [type for type in table.values() if type.readable and HEAD_SIZE % type.block == 0]
        names = [type.name for type in usable if _is_stored(call, type)]
        left_out = [name for name in table if name not in (*names, *always)]
        why = f"the backend cannot store them, the host cannot read them, or a head of {HEAD_SIZE} is not whole blocks"
    facts = {"types from": source, "types left out": f"{', '.join(left_out)}: {why}" if left_out else "none"}
    return {name: table[name] for name in (*names, *always) if name in table}, facts
