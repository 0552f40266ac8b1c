"""What a baseline was made for, and how a run differs from that. Builds may differ: that is what a baseline is for."""

import re
import shlex
import zlib
from collections.abc import Mapping, Sequence
from pathlib import PurePath

from tqconf.report.model import Report
from tqconf.text.redaction import HIDDEN, is_secret, redact, redact_settings

# An expectations file of the first release does not say what it was made for, but these reasons give it away.
_SUBJECT_BY_REASON = {
    "serving with vLLM needs a GPU": "vllm",
    "the reference has no planner": "reference",
    "the reference has no server": "reference",
    "ggml has neither pages nor Triton kernels": "ggml",
}
# Earlier releases gave every hybrid canary this flag, so their baselines have it whether or not the recipe does.
_ONCE_FORCED = "--gdn-prefill-backend triton"


def _portable(words: Sequence[str]) -> str:
    """Join a command's words, with each absolute path cut to its name: runners keep files in different places."""
    return redact(shlex.join(PurePath(word).name if word.startswith("/") else word for word in words))


def _setting(name: str, value: str) -> str:
    """Spell a variable. A hidden value may still tune the build, so it leaves one byte: too little to guess it by."""
    shown = redact_settings({name: value})[name]
    if shown == HIDDEN and not is_secret(name):
        shown += f"#{zlib.crc32(value.encode(errors='replace')) % 256:02x}"
    return f"{name}={shown}"


def identity_of(
    subject: str, target: str | None, arguments: Sequence[str], variables: Mapping[str, str]
) -> dict[str, str]:
    """Return a run's identity. `arguments` are a server's model and flags, without the program that is the build."""
    settings = [_setting(name, value) for name, value in variables.items() if "VISIBLE_DEVICES" not in name]
    return {
        "subject": "ggml" if subject.startswith("ggml:") else subject,
        "target": target or "none",
        "recipe": _portable(arguments) or "none",
        "variables": " ".join(sorted(settings)) or "none",
    }


def stored_identity(report: Report) -> dict[str, str]:
    """Return what a report was made for. An older one may show values that are hidden now."""
    made_for = report.scope.made_for or _first_release_identity(report)
    variables = {"variables": _as_spelled_now(made_for["variables"], "none")} if "variables" in made_for else {}
    return made_for | variables


def _first_release_identity(report: Report) -> dict[str, str]:
    """Return what a report of the first release tells. Its command still has the launcher before the model."""
    seen = report.scope.emulated or "gpu" in report.environment
    served = report.subject.get("model") if "url" in report.subject else ""
    command = report.subject.get("command")
    arguments = shlex.split(command) if command else [served] if served else []
    identity = identity_of(report.subject["name"], report.scope.target if seen else None, arguments, {})
    return {name: identity[name] for name in ("subject", "target")} | {"command": identity["recipe"]}


def identity_by_reasons(left_out: Sequence[str]) -> dict[str, str]:
    subject = next((_SUBJECT_BY_REASON[reason] for reason in left_out if reason in _SUBJECT_BY_REASON), None)
    return {"subject": subject} if subject else {}


def _parts(name: str, text: str) -> list[str]:
    """Split a recipe into its model and its flags with their values, and variables into their settings."""
    return re.split(r" (?=--?[A-Za-z])" if name == "recipe" else r" (?=\w+=)", text)


def _as_spelled_now(stored: str, ours: str) -> str:
    """Respell a baseline's variables. Earlier releases hid values by other rules, and left no checksum."""
    known = {setting.partition("=")[0]: setting for setting in _parts("variables", ours)}
    names = "|".join([r"[A-Z_][A-Z\d_]*", r"\w+_proxy", *map(re.escape, known)])
    settings = []
    for setting in re.split(rf" (?=(?:{names})=)", stored):
        name, is_set, value = setting.partition("=")
        if not is_set or value.startswith(f"{HIDDEN}#"):
            settings.append(setting)
        elif HIDDEN in value:
            settings.append(known.get(name, f"{name}={HIDDEN}"))
        else:
            settings.append(_setting(name, value))
    return " ".join(settings)


def differences(baseline: Mapping[str, str], run: Mapping[str, str]) -> list[str]:
    """Return a sentence for each thing in which a run is not what the baseline was made for."""
    baseline = dict(baseline)
    if command := baseline.pop("command", None):
        model = _parts("recipe", run["recipe"])[0]
        baseline["recipe"] = command[max(command.find(model), 0) :]
    if "recipe" in baseline:
        baseline["recipe"] = redact(baseline["recipe"])
    if "variables" in baseline:
        baseline["variables"] = _as_spelled_now(baseline["variables"], run.get("variables", "none"))
    forced = [_ONCE_FORCED] if "hybrid-canary" in baseline.get("recipe", "") else []
    found = []
    for name in (name for name in run if name in baseline):
        theirs, ours = _parts(name, baseline[name]), _parts(name, run[name])
        only_theirs = " ".join(part for part in theirs if part not in ours and part not in forced)
        only_ours = " ".join(part for part in ours if part not in theirs)
        if only_theirs or only_ours:
            found.append(
                f"{name}: the baseline has {only_theirs or 'nothing'}, where this run has {only_ours or 'nothing'}"
            )
    return found
