"""Read a recipe: one that ships with the suite, a YAML file, or a file with a pasted command."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from tqconf.canaries import CANARIES
from tqconf.catalog import load_fixture
from tqconf.outcomes import BadInput
from tqconf.paths import FIXTURES
from tqconf.recipes import lucebox, shell
from tqconf.recipes.llama import LlamaRecipe
from tqconf.recipes.recipe import Recipe, starts_container
from tqconf.recipes.vllm import VllmRecipe
from tqconf.report.secrets import scrub
from tqconf.userfiles import Section, read_text, validate

SHIPPED = FIXTURES / "recipes"
_OURS_TO_SET = ("--model", "--host", "--port", "--api-key", "--api-key-file", "--uds", "--slot-save-path")
_YAML_START = re.compile(r"""(?:[ \t]*(?:#.*|---|```.*)?\n)*\s*(\{|["']?[\w-]+["']? *:(\s|$))""")
_VLLM_PROGRAM = re.compile(r"vllm serve|python[\d.]* -m vllm\.entrypoints\.openai\.api_server")


class _RecipeFile(Section):
    model: str
    flags: str | list[str] = ""
    environment: dict[str, str] = {}  # noqa: RUF012
    launch: str = "vllm serve"
    geometry: str | None = None


def _known_geometry(model: str) -> str | None:
    def letters(name: str) -> str:
        return re.sub(r"[^a-z0-9]", "", name.lower())

    return next((name for name in load_fixture("models") if letters(name) in letters(model)), None)


def _anchored(word: str, folder: Path) -> str:
    """A relative path starts at the recipe's folder, or else at the current one."""
    if re.fullmatch(r"[^\s{]{1,255}", word) and re.search(r"[/.]\w*[A-Za-z]|\./", word):
        return next((str((base / word).absolute()) for base in (folder, Path()) if (base / word).exists()), word)
    return word


def _split_command(words: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """Where the launcher ends, and the model and flags begin."""
    for index, word in enumerate(words):
        if word == "serve" or word.endswith((".api_server", "llama-server", lucebox.PROGRAM)):
            return words[: index + 1], words[index + 1 :]
    names = [word.partition("=")[0] for word in words]
    for flag in ("--model", "-m"):  # an image or a script whose entry point is the server
        if flag in names:
            return words[: names.index(flag)], words[names.index(flag) :]
    raise BadInput("it has no `vllm serve`, `llama-server` or --model")


def _build(path: Path, launch: Sequence[str], words: Sequence[str], environment: dict[str, str]) -> Recipe:
    hints = [*launch, *(word for word in words if word.endswith(".gguf") and "serve" not in launch)]
    kind: type[Recipe]
    kind = LlamaRecipe if any(re.search(r"llama[-.](server|cpp)|\.gguf$", word) for word in hints) else VllmRecipe
    kind = lucebox.LuceboxRecipe if launch[-1].endswith(lucebox.PROGRAM) else kind
    if words and not words[0].startswith("-"):
        words = ["--model", *words]
    if not starts_container(launch):
        launch, words = ([_anchored(word, path.parent) for word in part] for part in (launch, words))
    if _VLLM_PROGRAM.fullmatch(" ".join(launch)) and find_spec("vllm"):
        launch = ()
    recipe = kind(path.stem, "", kind.parse_flags(words), tuple(environment.items()), tuple(launch))
    recipe.remember_secrets()
    model = recipe.value("--model") or ""
    if not model and kind is not LlamaRecipe:
        raise BadInput("it names no model")
    recipe = replace(recipe.without(*_OURS_TO_SET), model=model, geometry=_known_geometry(model))
    _ = recipe.drafts, getattr(recipe, "graphs", None)  # bad JSON is reported now
    canary = {f"{name}-canary": canary for name, canary in CANARIES.items()}.get(model.lower())
    return replace(recipe, model=canary) if canary else recipe


def _from_yaml(path: Path, text: str) -> Recipe:
    try:
        data: Any = yaml.load(re.sub(r"(?m)^```.*", "", text), yaml.BaseLoader)  # every value stays as it is spelt
    except yaml.YAMLError as error:
        raise BadInput(f"it is not valid YAML: {' '.join(str(error).split())}") from None
    file = validate(_RecipeFile, data, path)
    variables, launch = shell.split(file.launch)
    if not launch:
        raise BadInput("launch is empty")
    items = (
        [file.flags]
        if isinstance(file.flags, str)
        else [i if re.match(r"-[\w.-]+\s", i) else shlex.quote(i) for i in file.flags]
    )
    words = shell.split("\n".join(["--model", shlex.quote(file.model), *items]))[1]
    recipe = _build(path, launch, words, variables | file.environment)
    if file.geometry and file.geometry.lower() not in load_fixture("models"):
        raise BadInput(f"geometry is one of {', '.join(load_fixture('models'))}, not {file.geometry!r}")
    return replace(recipe, geometry=file.geometry.lower()) if file.geometry else recipe


def load_recipe(name: str, *, on_canary: bool = False) -> Recipe:
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.yaml"))}
    path = Path(name).expanduser()
    if not path.exists():
        if name.lower() not in shipped:
            raise BadInput(scrub(f"there is no file or recipe {name!r}; the suite has {', '.join(shipped)}"))
        path = shipped[name.lower()]
    text = read_text(path)
    try:
        if _YAML_START.match(text):
            recipe = _from_yaml(path, text)
        else:
            variables, words = shell.split(text)
            launch, rest = _split_command(words)
            recipe = _build(path, launch or ("vllm", "serve"), rest, variables)
    except BadInput as error:
        raise BadInput(scrub(f"{path}: {str(error).removeprefix(f'{path}: ').removeprefix(f'{path} ')}")) from None
    return recipe.on_canary() if on_canary or recipe.canary else recipe
