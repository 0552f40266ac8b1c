"""Read a recipe: one that ships with the suite, a YAML file, or a file with a pasted command."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tqconf.canaries import CANARIES
from tqconf.core.errors import BadInput
from tqconf.core.paths import FIXTURES
from tqconf.core.redaction import redact, remember
from tqconf.core.user_files import Section, one_line, parse_yaml, read_text, validate
from tqconf.servers import shell
from tqconf.servers.containers import starts_container
from tqconf.servers.engines import all_engines, engine_launched_by
from tqconf.servers.engines.base import Recipe
from tqconf.servers.flags import Flags
from tqconf.spec.catalog import load_fixture

SHIPPED = FIXTURES / "recipes"
DEFAULT_LAUNCH = "vllm serve"
_OURS_TO_SET = r"--(model|host|port|api-key|api-key-file|uds|slot-save-path)"
_LAUNCH_VARIABLE = re.compile(r"(?:--env=|-e=?)?(?P<name>[\w.-]+)=(?P<value>.*)", re.DOTALL)
_FIRST_STATEMENT = re.compile(r"(?m)^[ \t]*(?!#|---$|```)(\S.*)")
_YAML_START = re.compile(r"""\{|["']?[\w-]+["']? *:(\s|$)""")


class _RecipeFile(Section):
    model: str
    flags: str | list[str] = ""
    environment: dict[str, str] = {}  # noqa: RUF012
    launch: str = DEFAULT_LAUNCH
    geometry: str | None = None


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


def _known_geometry(model: str) -> str | None:
    def letters(name: str) -> str:
        return re.sub(r"[^a-z0-9]", "", name.lower())

    spelling = letters(model)
    return next((name for name in load_fixture("models") if letters(name) in spelling), None)


def _anchored(word: str, folder: Path) -> str:
    """Make a word absolute if it is a path that starts at the recipe's folder, or else at the current one."""
    if re.fullmatch(r"[^\s{]{1,255}", word) and re.search(r"[/.]\w*[A-Za-z]|\./", word):
        return next((str((base / word).absolute()) for base in (folder, Path()) if os.path.exists(base / word)), word)
    return word


def _launch_length(words: Sequence[str]) -> int:
    """Return how many words of a command come before its model and flags."""
    for index, word in enumerate(words):
        if any(engine.is_program(word) for engine in all_engines()):
            return index + 1
    names = [word.partition("=")[0] for word in words]
    for flag in ("--model", "-m"):  # an image or a script whose entry point is the server
        if flag in names:
            return names.index(flag)
    raise BadInput("it has no `vllm serve`, `llama-server` or --model")


def _build(path: Path, launch: Sequence[str], words: Sequence[str], environment: dict[str, str]) -> Recipe:
    engine = engine_launched_by(launch, words)
    if words and not words[0].startswith("-"):
        words = ["--model", *words]
    if not starts_container(launch):
        launch = [_anchored(word, path.parent) for word in launch]
        words = [_anchored(word, path.parent) for word in words]
    flags = Flags.parse(words, engine.aliases)
    model = flags.value("--model") or ""
    recipe = Recipe(
        name=path.stem,
        engine=engine,
        model={f"{kind}-canary": canary for kind, canary in CANARIES.items()}.get(model.lower(), model),
        flags=flags,
        environment=tuple(environment.items()),
        launch=() if engine.is_installed_build(launch) else tuple(launch),
        geometry=_known_geometry(model),
    )
    remember_secrets(recipe)
    if not model and engine.needs_model:
        raise BadInput("it names no model")
    engine.settings(recipe)  # so that a flag which cannot be read is reported now
    return recipe.without_flags(_OURS_TO_SET)


def _from_yaml(path: Path, text: str) -> Recipe:
    file = validate(_RecipeFile, parse_yaml(re.sub(r"(?m)^```.*", "", text), path), path)
    variables, launch = shell.split(file.launch)
    if not launch:
        raise BadInput("launch is empty")
    if not isinstance(file.flags, str):  # an item is a flag with its values, or one word
        file.flags = "\n".join(item if re.match(r"-[\w.-]+\s", item) else shlex.quote(item) for item in file.flags)
    _, words = shell.split(f"--model {shlex.quote(file.model)}\n{file.flags}")
    recipe = _build(path, launch, words, variables | file.environment)
    if file.geometry and file.geometry.lower() not in load_fixture("models"):
        raise BadInput(f"geometry is one of {', '.join(load_fixture('models'))}, not {file.geometry!r}")
    return replace(recipe, geometry=file.geometry.lower()) if file.geometry else recipe


def _from_command(path: Path, text: str) -> Recipe:
    variables, words = shell.split(text)
    length = _launch_length(words)
    return _build(path, words[:length] or DEFAULT_LAUNCH.split(), words[length:], variables)


def load_recipe(name: str, *, on_canary: bool = False) -> Recipe:
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.yaml"))}
    path = Path(name).expanduser()
    if not path.exists():
        if name.lower() not in shipped:
            raise BadInput(redact(f"there is no file or recipe {name!r}; the suite has {', '.join(shipped)}"))
        path = shipped[name.lower()]
    text = read_text(path)
    first = _FIRST_STATEMENT.search(text)
    try:
        recipe = _from_yaml(path, text) if first and _YAML_START.match(first[1]) else _from_command(path, text)
    except BadInput as error:
        names_the_file = str(error).startswith((f"{path}: ", f"{path} "))
        raise BadInput(one_line(str(error) if names_the_file else f"{path}: {error}")) from None
    return recipe.engine.on_canary(recipe) if on_canary or recipe.canary else recipe
