"""Make a recipe of a server that was found in a file."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path, PurePath

from tqconf.canaries import CANARIES
from tqconf.recipes.launch_files.config_file import flags_of_config, start_folders
from tqconf.recipes.launch_files.context import (
    Container,
    FoundServer,
    LaunchFileContext,
    is_unknown,
    known_part,
    refusal,
    unknown_part,
)
from tqconf.recipes.launch_files.environment import FINDS_CODE, Environment
from tqconf.recipes.launch_files.formats import Format
from tqconf.recipes.launch_files.places import Word, texts
from tqconf.recipes.launch_files.recipe_yaml import DEFAULT_LAUNCH
from tqconf.recipes.launch_files.supplied import AT_THE_START, OPTION, PLACEHOLDER, Wanted
from tqconf.report.model import OpenQuestion
from tqconf.servers.containers import run_option
from tqconf.servers.engines import all_engines, engine_launched_by
from tqconf.servers.engines.base import Recipe, ServingEngine
from tqconf.servers.flags import Flags, is_flag
from tqconf.servers.recipe_secrets import remember_secrets
from tqconf.spec.models import model_named_in
from tqconf.text.bad_input import BadInput
from tqconf.text.redaction import redact, remember
from tqconf.text.secret_patterns import is_secret
from tqconf.text.tuning import is_tuning
from tqconf.text.user_files import one_line

_OURS_TO_SET = r"--(model|host|port|api-key|api-key-file|uds|slot-save-path)"
_NO_ANSWER_DEPENDS_ON = re.compile(  # so the value of such a flag need not be known
    r"--(host|port|api-key(-file)?|uds|slot-save-path|served-model-name|alias|hf-token|download-dir|log-file|ssl-.*"
    r"|threads(-batch|-http)?|root-path|master-addr|data-parallel-address)|-a|-t|-tb"
)
_SWITCH = re.compile(r"--(no-)?(enforce-eager|async-scheduling|enable-(prefix-caching|chunked-prefill))")
_ONLY_SAYS_WHERE = re.compile(
    r"_(HOST|PORT|IP|ADDR(ESS)?|DIR|ROOT|HOME|URL|IFNAME|VISIBLE_DEVICES)$|_LOG(GING)?_LEVEL$"
)
_READ_BY_DOCKER_ITSELF = re.compile(r"PATH|HOME|LD_.*|DOCKER_.*|XDG_.*")
_NOT_AS_MEANT = {
    r"\s+[-#].*|\s+|\\": "a backslash that continues no line has become part of a word",
    r"(-[\w.-]+)?\u00a0.*|\S*\u00a0-.*": "a non-breaking space separates no words",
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
    # What the file gives the server, inside any container. A search path has a ? for each part that is not known.
    variables: Mapping[str, str]
    image: str | None  # of its container
    version: str | None  # that its log states
    notes: tuple[str, ...]  # how the file was read, where that has no bearing on a verdict
    open_questions: tuple[OpenQuestion, ...]  # what was assumed or left out, where it has
    setup: tuple[str, ...]  # the commands that run before the server, and may change its build
    why_cannot_start: str | None  # why `recipe` cannot be started, although its settings are known
    # The rest is for writing changes back.
    service: str | None = field(repr=False)
    supplied: Sequence[str] = field(repr=False)  # each NAME=VALUE of --tq-set
    server: FoundServer = field(repr=False)
    written: Sequence[WrittenFlag] = field(repr=False)
    files: Mapping[Path, str] = field(repr=False)
    other_servers: Sequence[FoundServer] = field(default=(), repr=False)  # that the file starts on the same machine

    def inherits(self, name: str) -> bool:
        """Tell whether the server would get this variable from the shell that runs tqconf."""
        return self.server.environment.inherits(name)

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


def _anchored(word: str, folders: Sequence[Path]) -> str:
    """Make a word absolute if it is a path that starts at one of these folders."""
    if re.fullmatch(r"[^\s{]{1,255}", word) and re.search(r"[/.]\w*[A-Za-z]|\./", word):
        return next((str((base / word).absolute()) for base in folders if os.path.exists(base / word)), word)
    return word


def _grouped(words: Sequence[Word], engine: ServingEngine) -> list[WrittenFlag]:
    """Return each flag with its values. A first word that is no flag is the model."""
    groups: list[list[Word]] = [[Word("--model", words[0].where)]] if words and not is_flag(words[0].text) else []
    for word in words:
        if is_flag(word.text):
            groups.append([])
        groups[-1].append(word)
    return [WrittenFlag(Flags.parse(texts(group), engine.aliases).items[0], group) for group in groups]


def _engine_of(program: list[str], image: str | None, arguments: list[str]) -> ServingEngine:
    """Tell the engine by its program, then by its image, and only then by hints such as a GGUF file."""
    known = [known_part(word) for word in program]
    certain = [engine for engine in all_engines() if known and engine.is_named_by(known)]
    certain += [engine for engine in all_engines() if re.search(engine.server_image, image or "")]
    return certain[0] if certain else engine_launched_by([known_part(image or ""), *known], arguments)


def _written_flags(file_context: LaunchFileContext, server: FoundServer, engine: ServingEngine) -> list[WrittenFlag]:
    """Return the server's flags in the order in which it takes them, so that the last one of a name wins."""
    words = list(server.arguments)
    for word in words:
        for pattern, mistake in _NOT_AS_MEANT.items():
            if re.fullmatch(pattern, word.text, re.DOTALL) and "{%" not in word.text:
                raise refusal(f"{word.where}: {mistake}", "write the word as the server should get it, or give its log")
    model_comes_first = bool(words) and not is_flag(words[0].text)
    flags = _grouped(words, engine)
    for flag in flags[1:] if model_comes_first else []:
        if flag.item[0] == "--model" and flag.item != flags[0].item:
            if reason := file_context.why_unknown(words[0].text):  # so the first word need not be a model
                raise refusal(reason)
            raise refusal(f"{flag.words[0].where}: it names a second model", "keep one of the two")
    for number, flag in enumerate([flag for flag in flags if flag.item[0] == engine.config_flag]):
        if number:
            raise refusal(f"{flag.words[0].where}: the server reads only one {flag.item[0]} file", "merge the two")
        if len(flag.words) != 2:
            raise refusal(
                f"{flag.words[0].where}: {flag.item[0]} reads a file only if that is the next word, and the only one",
                "write it so",
            )
        flags.remove(flag)
        flags = _grouped(flags_of_config(file_context, server, flag.words[1]), engine) + flags
    return flags


def _may_stay_unknown(flag: WrittenFlag) -> bool:
    name, *values = flag.item
    return bool(_NO_ANSWER_DEPENDS_ON.fullmatch(name)) and len(values) == 1 and known_part(values[0])[:1] != "-"


def _may_change_answers(variable: str) -> bool:
    return is_tuning(variable) and not _ONLY_SAYS_WHERE.search(variable) and not is_secret(variable)


def _with_supplied(
    file_context: LaunchFileContext, environment: Environment, flags: list[WrittenFlag], engine: ServingEngine
) -> Environment:
    """Return a server's variables with the user's values: for those not known, and for those that the caller gives."""
    supplied, variables = file_context.supplied, environment.variables
    if unseen := file_context.why_unknown(environment.unseen or ""):  # it may set a variable that stands for a flag
        for name, flag in engine.variable_flags.items():
            if name not in environment.changes and flag not in (one.item[0] for one in flags):
                variables[name] = file_context.unknown(Wanted(name, unseen, earlier=os.environ.get(name, "")))
    changes: dict[str, str | None] = {}
    for name, value in variables.items():
        text = file_context.value_of(name, value)
        changes[name] = text if text or not value else None
    for name in sorted(filter(is_tuning, supplied.values.keys() - environment.changes.keys() - changes.keys())):
        if supplied.is_unused(name) if unseen else environment.is_inherited:
            changes[name] = supplied.take(name, unseen or AT_THE_START) or None
    return environment.changed(changes)


def _needed_to_judge(variables: Mapping[str, str], flags: list[WrittenFlag], engine: ServingEngine) -> str:
    needed = [word for flag in flags if not _may_stay_unknown(flag) for word in flag.item]
    for name, value in variables.items():
        needed += [name, value] if re.fullmatch(engine.own_variables, name) and _may_change_answers(name) else [name]
    return "".join(needed)


def _needed_to_start(variables: Mapping[str, str], flags: list[WrittenFlag]) -> str:
    needed = [word for flag in flags if not re.fullmatch(_OURS_TO_SET, flag.item[0]) for word in flag.item]
    return "".join([*needed, *(value for name, value in variables.items() if FINDS_CODE.fullmatch(name))])


def unknowns_of(file_context: LaunchFileContext, server: FoundServer, *, to_start: bool) -> str:
    """Return all the unknown values that stand between a server and its recipe, and its start if that is wanted."""
    container = server.container
    engine = _engine_of(server.program, container.image if container else None, texts(server.arguments))
    flags = _grouped(server.arguments, engine)
    variables = _with_supplied(file_context, server.environment, flags, engine).variables
    needed = [server.depends_on, *(PurePath(word).name for word in server.program[-1:])]
    needed.append(_needed_to_judge(variables, flags, engine))
    if to_start:
        needed += [*server.program, _needed_to_start(variables, flags)]
        needed += _docker_run(server, container, variables, {})[0] if container else []
    return unknown_part("".join(needed))


def _known_variables(file_context: LaunchFileContext, server: FoundServer) -> dict[str, str]:
    """Return the server's variables, and say of each unknown one whether that bears on a verdict."""
    variables = {}
    if reason := file_context.why_unknown(server.environment.unseen or ""):
        advice = "write those variables into the file, or run `tqconf` where their source is at hand"
        server.questions.append(OpenQuestion(f"The server may have variables that were not seen: {reason}.", advice))
    for name, value in server.environment.variables.items():
        reason = file_context.why_unknown(value)
        if not reason or FINDS_CODE.fullmatch(name):
            variables[name] = known_part(value, "?")
        elif _may_change_answers(name):
            found = f"{name} was left out, since its value is not known: {reason}."
            server.questions.append(OpenQuestion(found, f"add {OPTION}={name}={PLACEHOLDER} with its value"))
        else:
            server.notes.append(f"{name} is left out, since {reason}")
    remember(variables)
    return variables


def _question_program(
    file_context: LaunchFileContext, server: FoundServer, engine: ServingEngine, folders: Sequence[Path]
) -> None:
    """Say what the server's own program may do beside what its words show."""
    program = [known_part(word) for word in server.program]
    if program and not engine.is_named_by(program):
        found = f"{server.where}: the program is not a known server, and may add flags of its own."
        advice = "give the command that this program runs, or test the running server with --tq-server"
        server.questions.append(OpenQuestion(found, advice, about_the_subject=True))
    elif reason := file_context.why_unknown(server.program[0] if program else ""):
        found = f"{server.where}: it is not known which program this is: {reason}."
        server.questions.append(OpenQuestion(found, "write its path out", about_the_subject=True))
    may_have_package = not (folders and folders[0].is_dir()) or (folders[0] / f"{engine.package}/__init__.py").is_file()
    if engine.package and "-m" in program and not server.container and may_have_package:
        found = f"{server.where}: `python -m` would take a package {engine.package} from the folder that it starts in."
        advice = f"start the server with `{' '.join(engine.installed_launch)}`"
        server.questions.append(OpenQuestion(found, advice, about_the_subject=True))


def _without_variables(run: list[str], is_dropped: Callable[[str], bool]) -> list[str]:
    """Return a `docker run` without the options that set these variables. An --env-file counts as no name."""
    words = iter(run[(start := run.index("run") + 1) :])
    kept = run[:start]
    for word in words:
        option = run_option(word)
        taken = [word, *islice(words, int(option.takes_next and word != "--"))]
        name = (option.value or taken[-1]).partition("=")[0] if option.name == "--env" else ""
        kept += [] if option.name in ("--env", "--env-file") and is_dropped(name) else taken
    return kept


def _docker_run(
    server: FoundServer, container: Container, variables: Mapping[str, str], as_flags: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Return the command that starts the container, and the variables that the suite has to hand to it."""
    image = container.image or "?"
    if container.is_command:
        options = _without_variables(container.run, as_flags.__contains__)
        outside = {name: value for name, value in container.outside.items() if name not in as_flags}
        return [*options, image, *server.program[len(container.entrypoint or []) :]], outside
    options = _without_variables(container.run, lambda _: True)
    handed = {name: value for name, value in variables.items() if not _READ_BY_DOCKER_ITSELF.fullmatch(name)}
    for name in [name for name in variables if name not in handed]:
        options += ["--env", f"{name}={variables[name]}"]
    if server.has_moved and server.folder:
        options += ["--workdir", str(server.folder)]
    if container.entrypoint is None and server.arguments == container.arguments[len(server.program) :]:
        return [*options, image, *server.program], handed
    return [*options, "--entrypoint", *server.program[:1], image, *server.program[1:]], handed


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


def launch_of(file_context: LaunchFileContext, kind: Format, server: FoundServer, service: str | None) -> Launch:
    if server.refusal:
        raise BadInput(server.refusal)
    container = server.container
    program = server.program or ([] if container else DEFAULT_LAUNCH.split())
    if program and (reason := file_context.why_unknown(PurePath(program[-1]).name)):
        raise refusal(reason)
    engine = _engine_of(program, container.image if container else None, texts(server.arguments))
    every_flag = _written_flags(file_context, server, engine)
    for name, *values in (flag.item for flag in every_flag):
        for value in values:
            remember({name: known_part(value)})
    server.environment = _with_supplied(file_context, server.environment, every_flag, engine)
    if reasons := file_context.why_unknown(_needed_to_judge(server.environment.variables, every_flag, engine)):
        raise refusal(reasons)
    variables = _known_variables(file_context, server)
    as_flags = {name: variables.pop(name) for name in engine.variable_flags if name in variables}
    written = [flag for flag in every_flag if not is_unknown("".join(flag.item))]
    given = {flag.item[0] for flag in written}
    written[:0] = [
        WrittenFlag((flag, as_flags[name]), [])
        for name, flag in engine.variable_flags.items()
        if name in as_flags and flag not in given
    ]

    folders = start_folders(file_context.path, server)
    _question_program(file_context, server, engine, folders)
    reasons_not_to_start = [container.why_cannot_start] if container else []
    if container:
        launch, environment = _docker_run(server, container, variables, as_flags)
        reasons_not_to_start += [] if container.image else [f"{container.where}: the container has no image"]
    else:
        launch, environment = [_anchored(word, folders) for word in program], variables
        written = [replace(flag, item=tuple(_anchored(word, folders) for word in flag.item)) for flag in written]
    needed = _needed_to_start(server.environment.variables, every_flag)
    reasons_not_to_start.append(file_context.why_unknown("".join([*launch, needed])))

    questions = dict.fromkeys([*file_context.questions, *server.questions, *file_context.supplied.questions()])
    flags = Flags(tuple(flag.item for flag in written))
    model = flags.value("--model") or ""
    recipe = Recipe(
        name=file_context.path.stem,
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
        path=file_context.path,
        format=kind,
        recipe=recipe.without_flags(_OURS_TO_SET),
        variables=variables,
        image=known_part(container.image, "?") if container and container.image else None,
        version=server.version,
        notes=tuple(dict.fromkeys([*file_context.supplied.notes(), *server.notes])),
        open_questions=tuple(replace(one, found=one_line(known_part(one.found, "?"))) for one in questions),
        setup=tuple(redact(known_part(command, "?")) for command in dict.fromkeys(server.setup)),
        why_cannot_start=next(filter(None, reasons_not_to_start), None),
        service=service,
        supplied=file_context.supplied.settings,
        server=server,
        written=written,
        files={path: file.text for path, file in file_context.files.items()},
    )
