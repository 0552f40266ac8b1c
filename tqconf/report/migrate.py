"""Upgrade a report or an expectations file of an earlier release as it is loaded. No other module knows of those.

The releases so far are 46f07dd, which recorded no `made_for`, and 16d9681. Both stored sentences where there are now
names and signatures. The sentences below are theirs, so they stay as they are when a message is reworded.
"""

import re
import shlex
from collections.abc import Iterable, MutableMapping
from contextlib import suppress
from typing import Any

from tqconf.outcomes.errors import QUOTE_THE_SUBJECT
from tqconf.report.identity import identity_of, shown_variable
from tqconf.report.model import NOT_APPLICABLE, Report
from tqconf.report.signatures import AND_SO_ON, signature_of
from tqconf.text.redaction import HIDDEN, redact
from tqconf.text.user_files import spelled

_NEEDS_BY_REASON = {
    "only requests reach this server's build": ["kernels", "engine"],
    "the subject has only kernels": ["engine", "e2e"],
    "serving with vLLM needs a GPU": ["e2e"],
    "the subject has a layout of its own": ["vllm-slots"],
    "ggml has neither pages nor Triton kernels": ["blocks", "triton"],
    "the reference has no planner": ["planner"],
    "the reference has no server": ["http-server"],
    "needs a GPU": ["gpu"],
    "the server has a real model, not a canary": ["canary"],
    "only the hybrid canary of version 2 has a lasting state": ["links"],
    "only a canary of version 2 has tokens with known odds": ["dice"],
    "only built-in servers have the canary with ballast": ["ballast"],
    "a canary has no language: give a real model with --tq-server or --tq-recipe": ["real-model"],
    "the server does not speculate": ["speculation"],
    "there is no unquantized server to compare with: see --tq-control": ["control"],
    "this server is not timed": ["timing"],
    "the server has only chat": ["completions"],
    "the server has completions, which show more than chat": ["chat-only"],
    "it can crash a faulty server: allow that with --tq-may-crash": ["may-crash"],
    "only --tq-control can show that a real model's cache is quantized": ["cache-evidence"],
    "the server does not tell its context length": ["known-context"],
    "the server is no llama-server": ["slots"],
    "slots are saved only by a llama-server that the suite starts directly or in a container": ["slot-files"],
    "the recipe has no --cache-reuse": ["cache-reuse"],
    "the recipe has no --context-shift": ["context-shift"],
    "the server's context is shorter": ["min-context"],
}

# How a message began, and what its signature has in that place. An expectations file cut a message at 60 characters.
_SIGNATURE_BY_START = {
    r"the subject was ended by ": "",
    r"the subject exited with status ": "exit ",
    r"ggml ended its process: without a word.*": "SIG...",
    r"ggml ended its process: ": "",
    r"ggml's graph ended with status ": "status ",
    r"the server does not boot: it (made no progress|was not ready).*": "boot timeout...",
    r"the server does not boot(: its last words.*)?": "boot",
    r"the server stopped answering \(\w*$": "disconnected...",
    r"the server stopped answering \(\w*\)(: its last.*)?": "disconnected",
    r"(HTTP \w+|the stream ended with).*": "HTTP N...",
    r"(no answer within|the answer goes on past|the stream goes on far)[^:]*(: its last.*|: ?)?": "",
    r"kernel (\w+)( reads| writes)?.*": r"\1\2...",
    r"(\S+) failed in a replayed graph": r"\1",
    r"vLLM cannot configure the model even without TurboQuant: ": "",
}
# It also cut a message at its first quote. With any text allowed after them, these would excuse too much.
_SHORT_SIGNATURES = {
    "": "",
    "boot": "boot",
    "disconnected": "disconnected",
    "AssertionError:": "AssertionError: in ...",
    "NotImplementedError:": "NotImplementedError: in ...",
    "AttributeError:": "AttributeError: '...",
    "KeyError:": "KeyError: '...",
}

# 46f07dd had none of these needs, and passed a case whose subject lacked what the case is about.
_UNKNOWN_TO_46F07DD = ["links", "dice", "ballast", NOT_APPLICABLE]
# It gave every hybrid canary this flag, whether or not the recipe had it.
_UNKNOWN_TO_BOTH = "traffic"  # the need of cases that neither release had
_FORCED_BY_46F07DD = "--gdn-prefill-backend triton"
# Its expectations files do not name their subject, but these reasons give it away.
_SUBJECT_BY_REASON = {
    "serving with vLLM needs a GPU": "vllm",
    "the reference has no planner": "reference",
    "the reference has no server": "reference",
    "ggml has neither pages nor Triton kernels": "ggml",
}
_FLAGS_WITH_SEVERAL_NAMES = ("--served-model-name", "--lora-modules", "--api-key", "--kv-cache-dtype-skip-layers")


def _needs(reasons: Iterable[str]) -> set[str]:
    return {need for reason in reasons for need in _NEEDS_BY_REASON.get(reason, [reason])}


def _signature(symptom: str, message: str) -> str:
    message = message.removeprefix("after its last answer, ")
    for start, replacement in _SIGNATURE_BY_START.items():
        if found := re.match(start, message):
            return signature_of(found.expand(replacement) + message[found.end() :])
    return signature_of(message) if symptom in QUOTE_THE_SUBJECT else ""


def _shortened_signature(symptom: str, start: str) -> str:
    """Return the signature for the start of a message, which is all that an expectations file kept."""
    signature = _signature(symptom, re.sub(r"(?<![\w.:/])/\S*$", AND_SO_ON, start))  # a path may have lost its name
    return _SHORT_SIGNATURES.get(signature, signature.removesuffix(AND_SO_ON) + AND_SO_ON)


def _variables(stored: str) -> str:
    """Hide values as they are hidden now. 16d9681 showed more of them, and left no checksum for the others."""
    settings: list[tuple[str, str]] = []
    for part in re.split(r" (?=\w+=)", stored):
        name, _, value = part.partition("=")
        follows_text = settings and HIDDEN not in settings[-1][1] and HIDDEN in shown_variable(*settings[-1])
        if follows_text and not (name.isupper() or name.endswith("_proxy")):
            first, start = settings.pop()  # one value, which has a space and an equals sign
            name, value = first, f"{start} {part}"
        settings.append((name, value))
    return " ".join(f"{name}={HIDDEN}" if HIDDEN in value else shown_variable(name, value) for name, value in settings)


def _recipe_in(command: str) -> str:
    """Return a command from its model on. The model is the last word that is neither a flag nor a flag's value."""
    words = command.split()
    with suppress(ValueError):  # a quote that does not close
        words = shlex.split(command)
    model, flag, values = 0, "", 0
    for index, word in enumerate(words):
        if re.match(r"--?[A-Za-z]", word):
            flag, values = word, int("=" in word)
            continue
        values += 1
        if (not flag or values > 1) and flag not in _FLAGS_WITH_SEVERAL_NAMES and not re.fullmatch(r"[\d.]+", word):
            model = index
    return identity_of("", None, words[model:], {})["recipe"]


def _on_todays_canary(recipe: str) -> str:
    """Return a recipe of 46f07dd with what the suite itself has since changed about its canary."""
    if re.match(r"hybrid-canary-\d+x\d+( |$)", recipe):
        recipe = recipe.replace(_FORCED_BY_46F07DD, f"[{_FORCED_BY_46F07DD}]")
    return recipe


def _made_for(stored: dict[str, str]) -> dict[str, str]:
    """Upgrade an identity. One that goes back to 46f07dd has a whole `command` in place of its `recipe`."""
    made_for = {name.lower(): value for name, value in stored.items()}
    if "command" in made_for:
        made_for["recipe"] = _on_todays_canary(_recipe_in(made_for.pop("command")))
    if "recipe" in made_for:
        made_for["recipe"] = redact(made_for["recipe"])
    if "=" in made_for.get("variables", ""):
        made_for["variables"] = _variables(made_for["variables"])
    return made_for


def _made_for_in_46f07dd(report: Report) -> dict[str, str]:
    scope, subject = report.scope, report.subject
    target = scope.target if scope.emulated or "gpu" in report.environment else None
    model = subject.get("model", "") if "url" in subject else ""
    identity = identity_of(subject["name"], target, [], {})
    command = subject.get("command") or shlex.quote(model or "none")
    return {"subject": identity["subject"], "target": identity["target"], "command": command}


def upgrade_report(report: Report, stored: dict[str, Any]) -> None:
    """Fill in what a report lacks, if the JSON that it was read from is of an earlier release."""
    if "unmet_needs" in stored["scope"]:
        return
    scope = report.scope
    scope.unmet_needs = {case: sorted(_needs([reason])) for case, reason in scope.left_out.items()}
    scope.also_excused = [_UNKNOWN_TO_BOTH, *(() if scope.made_for else _UNKNOWN_TO_46F07DD)]
    scope.made_for = _made_for(scope.made_for or _made_for_in_46f07dd(report))
    for result in report.failures():
        result.signature = _signature(str(result.symptom), result.message) if result.limit is None else ""


def upgrade_expectations(document: MutableMapping[str, Any]) -> None:
    """Turn a TOML document into one of schema 2, if it has schema 1. Its types must have been checked."""

    def get(table: MutableMapping[str, Any], key: str, default: Any) -> Any:
        return table.get(spelled(table, key), default)

    if str(get(document, "schema", 1)) != "1":
        return
    reasons = [str(reason) for reason in get(document, "left_out", [])]
    stored = {str(name): str(value) for name, value in get(document, "made_for", {}).items()}
    subjects = [{"subject": _SUBJECT_BY_REASON[reason]} for reason in reasons if reason in _SUBJECT_BY_REASON]
    excused = _needs(reasons).union(() if get(stored, "recipe", None) else _UNKNOWN_TO_46F07DD)
    excused.add(_UNKNOWN_TO_BOTH)

    document[spelled(document, "schema")] = 2
    document[spelled(document, "left_out")] = sorted(excused)
    if (made_for := _made_for(stored or next(iter(subjects), {}))) != stored:
        document[spelled(document, "made_for")] = made_for
    for entry in get(document, "cases", {}).values():
        symptom, has_message, start = str(get(entry, "fails", "")).partition(":")
        if has_message:
            entry[spelled(entry, "fails")] = symptom
            if signature := _shortened_signature(symptom.lower(), start.strip()):
                entry["signature"] = signature
