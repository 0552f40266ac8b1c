"""What a baseline was made for, and how a run differs from that. Builds may differ: that is what a baseline is for."""

import re
import shlex
import zlib
from collections.abc import Mapping, Sequence
from pathlib import PurePath

from tqconf.text.redaction import HIDDEN, redact, redact_settings
from tqconf.text.secret_patterns import is_secret


def _portable(words: Sequence[str]) -> str:
    """Join a command's words, with each absolute path cut to its name: runners keep files in different places."""
    return redact(shlex.join(PurePath(word).name if word.startswith("/") else word for word in words))


def shown_variable(name: str, value: str) -> str:
    """Return `NAME=value`. A hidden value may still tune the build, so it leaves a checksum, too short to reveal it."""
    shown = redact_settings({name: value})[name]
    if shown == HIDDEN and not is_secret(name):
        shown += f"#{zlib.crc32(value.encode(errors='replace')) % 256:02x}"
    return f"{name}={shown}"


def identity_of(
    subject: str, target: str | None, arguments: Sequence[str], variables: Mapping[str, str]
) -> dict[str, str]:
    """Return a run's identity. `arguments` are a server's model and flags, without the program that is the build."""
    settings = [shown_variable(name, value) for name, value in variables.items() if "VISIBLE_DEVICES" not in name]
    return {
        "subject": "ggml" if subject.startswith("ggml:") else subject,
        "target": target or "none",
        "recipe": _portable(arguments) or "none",
        "variables": " ".join(sorted(settings)) or "none",
    }


def _parts(name: str, text: str) -> list[str]:
    """Split a recipe into its model and its flags with their values, and variables into their settings."""
    if name == "recipe" and re.match(r"\S+-canary-\d", text):  # the suite chooses its version and its cache's size
        text = re.sub(r"^(\S+-canary-\d+x\d+)-v\d+", r"\1", text)
        text = re.sub(r" --kv-cache-memory-bytes \d+", "", text)
    return re.split(r" (?=\[?--?[A-Za-z])" if name == "recipe" else r" (?=\w+=)", text)


def _allows(expected: str, actual: str) -> bool:
    """Tell whether a part of a baseline fits a part of a run. A hidden value without a checksum fits any value."""
    if expected.endswith(f"={HIDDEN}"):
        return actual.startswith(expected.removesuffix(HIDDEN))
    return expected in (actual, f"[{actual}]")


def differences(baseline: Mapping[str, str], run: Mapping[str, str]) -> list[str]:
    """Return a sentence for each way in which a run is not what the baseline was made for.

    What the baseline does not state is not compared, and a flag that it has in square brackets is optional.
    """
    found = []
    for name in (name for name in run if name in baseline):
        expected, actual = _parts(name, baseline[name]), _parts(name, run[name])
        required = [part for part in expected if not part.startswith("[-")]
        missing = " ".join(part for part in required if not any(_allows(part, other) for other in actual))
        added = " ".join(part for part in actual if not any(_allows(other, part) for other in expected))
        if missing or added:
            found.append(f"{name}: the baseline has {missing or 'nothing'}, where this run has {added or 'nothing'}")
    return found
