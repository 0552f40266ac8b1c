"""Make a recipe of a server that was found in a file."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

from tqconf.canaries import CANARIES
from tqconf.core.errors import BadInput
from tqconf.core.redaction import is_secret, remember
from tqconf.servers.engines import all_engines, engine_launched_by
from tqconf.servers.engines.base import Recipe, ServingEngine
from tqconf.servers.flags import Flags, is_flag
from tqconf.servers.launch_files.config_file import flags_of_config
from tqconf.servers.launch_files.formats import Format
from tqconf.servers.launch_files.places import Word, texts
from tqconf.servers.launch_files.reading import Container, FoundServer, Reading, is_unknown, known_part, refusal
from tqconf.servers.launch_files.recipe_yaml import DEFAULT_LAUNCH
from tqconf.spec.models import model_named_in

_OURS_TO_SET = r"--(model|host|port|api-key|api-key-file|uds|slot-save-path)"
_NO_ANSWER_DEPENDS_ON = re.compile(  # so the value of such a flag need not be known
    r"--(host|port|api-key(-file)?|uds|slot-save-path|served-model-name|alias|hf-token|download-dir|log-file|ssl-.*"
    r"|threads(-batch|-http)?|root-path|master-addr|data-parallel-address)|-a|-t|-tb"
)
_SWITCH = re.compile(r"--(no-)?(enforce-eager|async-scheduling|enable-(prefix-caching|chunked-prefill))")
_ONLY_SAYS_WHERE = re.compile(r"HOST|PORT|_IP|ADDR|DIR|ROOT|PATH|HOME|LOG|URL")
_READ_BY_DOCKER_ITSELF = re.compile(r"PATH|HOME|LD_.*|DOCKER_.*|XDG_.*")
_LAUNCH_VARIABLE = re.compile(r"(?:--env=|-e=?)?(?P<name>[\w.-]+)=(?P<value>.*)", re.DOTALL)
_NOT_AS_MEANT = {
    r"\s+-.*|\s+|\\": "a backslash that continues no line has become part of a word",
    r"[\u2013\u2014].*": "a flag starts with a typographic dash",
    r"(-[\w.-]+=)?[\u2018\u201c].*": "typographic quotes quote nothing",
    r"--[\w.-]+\s.*": "a flag and its value are one word, which the server does not accept",
    r"\.\.\.|\u2026|<[\w -]+>": "this is a placeholder that nothing fills in",
    r"(.*=)?(\$[A-Z_]+|\$\([\w.-]+\)|%\w+%)|.*\$\{\w+[:}-].*": "nothing fills in this variable",
    r".*\x1b.*": "it has a terminal's colour codes",
    r"[^{]*(\{[^{]+)*\{\{ *[\w.$].*": "this is a template",
}


@dataclass(frozen=True)
class WrittenFlag:
    item: tuple[str, ...]  # as `Flags` has it
    words: list[Word]


@dataclass(frozen=True)
class Launch:
    """One server of a user's file."""

    path: Path
    format: Format
    recipe: Recipe  # starts the server as the file does: in its container, or with its own program
    variables: Mapping[str, str]  # that the file gives the server, inside any container
    image: str | None  # of its container
    version: str | None  # that its log states
    notes: tuple[str, ...]  # what was assumed or left out, to be shown to the user
    obstacle: str | None  # why `recipe` cannot be started, although its settings are known
    # The rest is for writing changes back.
    service: str | None = field(repr=False)
    server: FoundServer = field(repr=False)
    written: Sequence[WrittenFlag] = field(repr=False)
    files: Mapping[Path, str] = field(repr=False)

    @property
    def installed(self) -> Recipe:
        """The same model, flags and variables for the build that is installed here."""
        launch = self.recipe.engine.installed_launch or self.recipe.launch
        launch = () if self.recipe.engine.is_installed_build(launch) else launch
        variables = {
            name: value for name, value in self.variables.items() if not _READ_BY_DOCKER_ITSELF.fullmatch(name)
        }
        environment = tuple(variables.items()) if self.server.container else self.recipe.environment
        return replace(self.recipe, launch=launch, environment=environment)


def remember_secrets(recipe: Recipe) -> None:
    """Hide from now on the secrets of a recipe's variables, launch command, model and flags."""
    remember(dict(recipe.environment))
    remember({"launch": shlex.join(recipe.launch), "model": str(recipe.model)})
    for word in recipe.launch:  # NAME=value, alone or as the value of docker's option, may hold spaces
        if variable := _LAUNCH_VARIABLE.fullmatch(word):
            remember({variable["name"]: variable["value"]})
    for name, *values in recipe.flags.items:
        for value in values:
            remember({name: value})


def _anchored(word: str, folders: Sequence[Path]) -> str:
    """Make a word absolute if it is a path that starts at one of these folders."""
    if re.fullmatch(r"[^\s{]{1,255}", word) and re.search(r"[/.]\w*[A-Za-z]|\./", word):
        return next((str((base / word).absolute()) for base in folders if os.path.exists(base / word)), word)
    return word


def _grouped(words: Sequence[Word], engine: ServingEngine) -> list[WrittenFlag]:
    groups: list[list[Word]] = []
    for word in words:
        if is_flag(word.text) or not groups:
            groups.append([])
        groups[-1].append(word)
    return [WrittenFlag(Flags.parse(texts(group), engine.aliases).items[0], group) for group in groups]


def _engine_of(program: list[str], image: str | None, arguments: list[str]) -> ServingEngine:
    """Tell the engine by its program, then by its image, and only then by hints such as a GGUF file."""
    known = [known_part(word) for word in program]
    certain = [engine for engine in all_engines() if known and engine.is_named_by(known)]
    certain += [engine for engine in all_engines() if re.search(engine.server_image, image or "")]
    return certain[0] if certain else engine_launched_by([known_part(image or ""), *known], arguments)


def _written_flags(reading: Reading, server: FoundServer, engine: ServingEngine) -> list[WrittenFlag]:
    """Return the server's flags in the order in which it takes them, so that the last one of a name wins."""
    words = list(server.arguments)
    for word in words:
        for pattern, slip in _NOT_AS_MEANT.items():
            if re.fullmatch(pattern, word.text, re.DOTALL) and "{%" not in word.text:
                raise refusal(f"{word.where}: {slip}", "write the word as the server should get it, or give its log")
    model_comes_first = bool(words) and not is_flag(words[0].text)
    if model_comes_first:
        words.insert(0, Word("--model", words[0].where))
    flags = _grouped(words, engine)
    for flag in flags[1:] if model_comes_first else []:
        if flag.item[0] == "--model" and flag.item != flags[0].item:
            if reason := reading.why_unknown(words[1].text):  # so the first word need not be a model
                raise refusal(reason)
            raise refusal(f"{flag.words[0].where}: it names a second model", "keep one of the two")
    for flag in [flag for flag in flags if flag.item[0] == engine.config_flag]:
        if len(flag.words) != 2:
            raise refusal(
                f"{flag.words[0].where}: {flag.item[0]} reads a file only if that is the next word, and the only one",
                "write it so",
            )
        flags.remove(flag)
        flags = _grouped(flags_of_config(reading, server, flag.words[1]), engine) + flags
    return flags


def _certain_flags(reading: Reading, flags: list[WrittenFlag], unknown: list[str]) -> list[WrittenFlag]:
    """Drop the flags whose values neither are known nor matter, and add the reasons to `unknown`. Refuse any other."""
    kept = []
    for flag in flags:
        name, *values = flag.item
        for value in values:
            remember({name: known_part(value)})
        reason = reading.why_unknown(" ".join(flag.item))
        if not reason:
            kept.append(flag)
        elif not _NO_ANSWER_DEPENDS_ON.fullmatch(name) or len(values) > 1 or "-" in known_part(values[0])[:1]:
            raise refusal(reading.why_unknown(" ".join(values[1:])) or reason)
        elif not re.fullmatch(_OURS_TO_SET, name):
            unknown.append(reason)
    return kept


def _certain_variables(
    reading: Reading, variables: Mapping[str, str], engine: ServingEngine, unknown: list[str]
) -> dict[str, str]:
    for name, value in variables.items():
        if reason := reading.why_unknown(name + value):
            matters = re.fullmatch(engine.own_variables, name) and not _ONLY_SAYS_WHERE.search(name)
            if is_unknown(name) or (matters and not is_secret(name)):
                raise refusal(reason)
            unknown.append(f"{known_part(name)} is left out, since {reason}")
    return {name: value for name, value in variables.items() if not is_unknown(value)}


def _docker_run(server: FoundServer, container: Container, variables: dict[str, str], dropped: set[str]) -> list[str]:
    """Return the command that starts the container. `variables` loses those that the command itself sets."""
    options = []
    for word in container.run:
        setting = _LAUNCH_VARIABLE.fullmatch(word)
        if not (setting and setting["name"] in dropped):
            options.append(word)
        elif options[-1] in ("-e", "--env"):
            options.pop()
    image = container.image or "?"
    if container.is_command:
        return [*options, image, *server.program[len(container.entrypoint or []) :]]
    for name in [name for name in variables if _READ_BY_DOCKER_ITSELF.fullmatch(name)]:
        options += ["--env", f"{name}={variables.pop(name)}"]
    if container.entrypoint is None and server.arguments == container.arguments[len(server.program) :]:
        return [*options, image, *server.program]
    return [*options, "--entrypoint", *server.program[:1], image, *server.program[1:]]


def _check_values(recipe: Recipe, written: Sequence[WrittenFlag]) -> None:
    """Refuse a flag with a word too many or too few, or whose value the engine cannot read."""
    for flag in written:
        name, *values = flag.item
        if values and _SWITCH.fullmatch(name):
            reason = f"{flag.words[0].where}: {name} takes no value"
            raise refusal(reason, f"write it alone, or as --no-{name[2:].removeprefix('no-')} to turn it off")
        if name in recipe.engine.mixed_list_flags:
            continue
        numbers = [bool(re.fullmatch(r"[\d.]+[kKmM]?", value)) for value in values]
        has_stray_word = numbers[:1] == [True] and not all(numbers) and not _NO_ANSWER_DEPENDS_ON.fullmatch(name)
        if flag.words and len(values) != 1 and (has_stray_word or name in ("--model", *recipe.engine.cache_flags)):
            raise BadInput(f"{flag.words[0].where}: {name} takes one value, and has {len(values)}")
    try:
        recipe.engine.settings(recipe)
    except BadInput as error:
        cause = str(error).removeprefix(f"{recipe.name}: ")
        lines = [flag.words[0].where for flag in written if flag.words and cause.startswith(f"{flag.item[0]} ")]
        raise BadInput(": ".join([*lines[-1:], cause])) from None


def launch_of(reading: Reading, kind: Format, server: FoundServer, service: str | None) -> Launch:
    if server.refusal:
        raise BadInput(server.refusal)
    container = server.container
    program = server.program or ([] if container else DEFAULT_LAUNCH.split())
    if program and (reason := reading.why_unknown(PurePath(program[-1]).name)):
        raise refusal(reason)
    engine = _engine_of(program, container.image if container else None, texts(server.arguments))
    notes = list(server.notes)
    obstacles: list[str] = []

    left_out: list[str] = []
    variables = _certain_variables(reading, container.variables if container else server.variables, engine, left_out)
    remember(variables)
    if server.unseen_variables and engine.variable_flags:
        raise refusal(f"{server.unseen_variables}, and this server reads its flags from variables too")
    notes += [*left_out, *filter(None, [server.unseen_variables])]
    as_flags = {name: variables.pop(name) for name in engine.variable_flags if name in variables}
    written = _certain_flags(reading, _written_flags(reading, server, engine), obstacles)
    given = {flag.item[0] for flag in written}
    written[:0] = [
        WrittenFlag((flag, as_flags[name]), [])
        for name, flag in engine.variable_flags.items()
        if name in as_flags and flag not in given
    ]

    environment = dict(variables)
    if container:
        if container.is_command:  # the suite hands the script's own variables on to the container
            environment = {name: value for name, value in server.variables.items() if not is_unknown(value)}
            environment = {name: value for name, value in environment.items() if name not in as_flags}
        launch = _docker_run(server, container, environment, set(as_flags))
        obstacles += [] if container.image else [f"{container.where}: the container has no image"]
    else:
        folders = [*filter(None, [server.folder]), reading.path.parent, Path()]
        launch = [_anchored(word, folders) for word in program]
        written = [replace(flag, item=tuple(_anchored(word, folders) for word in flag.item)) for flag in written]
    obstacles += filter(None, [reading.why_unknown(" ".join(launch))])
    if server.program and not engine.is_named_by([known_part(word) for word in server.program]):
        notes.append(f"{server.where}: the program is not a known server, and may add flags of its own")
    if container and any("-packages/" in target for target in container.mounts):
        notes.append(
            f"{container.where}: files are mounted among the image's Python packages, and may change its build"
        )
    if server.setup:
        notes.append(f"these run before the server, and may change its build: {', '.join(server.setup[:8])}")

    flags = Flags(tuple(flag.item for flag in written))
    model = flags.value("--model") or ""
    recipe = Recipe(
        name=reading.path.stem,
        engine=engine,
        model={f"{canary_kind}-canary": canary for canary_kind, canary in CANARIES.items()}.get(model.lower(), model),
        flags=flags,
        environment=tuple(environment.items()),
        launch=() if engine.is_installed_build(launch) else tuple(known_part(word, "?") for word in launch),
        geometry=server.geometry or model_named_in(model),
        untested=("the commands before the server",) if server.setup else (),
    )
    remember_secrets(recipe)
    if not model and engine.needs_model:
        raise BadInput(f"{server.where}: it names no model: write the model first, or after --model")
    _check_values(recipe, written)
    return Launch(
        path=reading.path,
        format=kind,
        recipe=recipe.without_flags(_OURS_TO_SET),
        variables=variables,
        image=known_part(container.image, "?") if container and container.image else None,
        version=server.version,
        notes=tuple(dict.fromkeys(notes)),
        obstacle=next(iter(obstacles), None),
        service=service,
        server=server,
        written=written,
        files={path: file.text for path, file in reading.files.items()},
    )
