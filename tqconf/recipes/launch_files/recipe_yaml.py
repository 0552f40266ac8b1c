"""Read a recipe in the suite's own YAML, which docs/recipes.md describes."""

import os
import re
import shlex
from dataclasses import replace
from typing import Any

from tqconf.recipes.launch_files.context import FoundServer, LaunchFileContext
from tqconf.recipes.launch_files.docker_run import read_docker_run
from tqconf.recipes.launch_files.environment import Environment
from tqconf.recipes.launch_files.places import Excerpt, InCommand, Word, texts
from tqconf.recipes.launch_files.server_words import note_wrapper, wrapper_length
from tqconf.recipes.launch_files.shell_syntax import with_plain_quotes
from tqconf.recipes.launch_files.word_lists import Interpolator, split_words
from tqconf.recipes.launch_files.wrappers import wrappers_of
from tqconf.recipes.launch_files.yaml_tree import Entry, InList, yaml_string
from tqconf.servers.containers import starts_container
from tqconf.spec.catalog import load_fixture
from tqconf.text.bad_input import BadInput
from tqconf.text.user_files import Section, validate

DEFAULT_LAUNCH = "vllm serve"
OWN_KEYS = ("schema", "flags", "environment", "launch", "geometry")


class _RecipeFile(Section):
    model: str
    flags: str | list[str] = ""
    environment: dict[str, str] = {}  # noqa: RUF012
    launch: str = DEFAULT_LAUNCH
    geometry: str | None = None


def _split(excerpt: Excerpt) -> list[Word]:
    return split_words(with_plain_quotes(excerpt).blanked(r"(?m)(^|[ \t])#([ \t].*|--.*)?$").blanked(r"(?m)\\[ \t]*$"))


def _expanded(file_context: LaunchFileContext, words: list[Word], variables: dict[str, str]) -> list[Word]:
    expand = Interpolator(file_context, lambda name: variables.get(name, os.environ.get(name)))
    found = []
    for word in words:
        if "$(" in word.text or "`" in word.text:
            raise BadInput(f"{word.where}: a recipe cannot run other commands: put their output in its place")
        text = os.path.expanduser(expand.text(word.text.replace("$$", "$$$$"), word.where))
        is_bare = isinstance(word.place, InCommand) and re.fullmatch(r"\$(\w+|\{.*\})", word.place.spelling)
        found += [replace(word, text=part) for part in (text.split() if is_bare else [text])]
    return found


def read_recipe(file_context: LaunchFileContext, root: Entry, data: Any) -> FoundServer:
    file = validate(_RecipeFile, data, file_context.path)
    if file.geometry and file.geometry.lower() not in load_fixture("models"):
        raise BadInput(f"geometry is one of {', '.join(load_fixture('models'))}, not {file.geometry!r}")
    keys = {key.lower(): key for key in root.fields}
    entries = {key.lower(): value for key, value in root.fields.items()}

    variables: dict[str, str] = {}
    launch = _split(entries["launch"].excerpt) if "launch" in entries else [Word(w, "") for w in file.launch.split()]
    while launch and re.fullmatch(r"[A-Za-z_]\w*=.*|export|env|exec|nohup|&&|;", launch[0].text):
        name, equals, value = _expanded(file_context, [launch.pop(0)], variables)[0].text.partition("=")
        variables |= {name: value.removesuffix(";")} if equals else {}
    launch = _expanded(file_context, launch, variables)
    if not launch:
        raise BadInput("launch is empty")

    words = [Word("--model", root.where), Word(file.model, entries["model"].where)]
    flags = entries.get("flags")
    if flags and flags.is_list:
        for item in flags.items:  # a flag with its values, or one word
            place = InList(flags, item, item.excerpt)
            is_several = re.match(r"-[\w.-]+\s", item.text)
            own = _split(item.excerpt) if is_several else [Word(item.text, item.where, place)]
            words += [replace(word, used_at=place) for word in own]
    elif flags:
        words += _split(flags.excerpt)

    environment = Environment(variables | file.environment, is_inherited=True)
    server = FoundServer(texts(launch), _expanded(file_context, words, {}), root.where, environment)
    server.geometry = file.geometry and file.geometry.lower()
    server.folder = file_context.path.absolute().parent
    if starts_container(server.program) and "run" in server.program:
        end = server.program.index("run") + 1
        server.container = read_docker_run(file_context, launch[:end], launch[end:], environment, server.folder)
        server.container.outside = environment.variables  # the suite hands a recipe's variables on to the container
        inside = server.container.environment
        server.environment = replace(inside, changes={**environment.variables, **inside.changes})
        server.questions, server.folder = server.container.questions, None
        server.program = texts([*(server.container.entrypoint or []), *server.container.arguments])
    else:
        wrappers = wrappers_of(server.program)
        server.environment = wrappers.passed_on(environment)
        if length := wrapper_length(server.program[wrappers.length :]):
            note_wrapper(server, launch[wrappers.length : wrappers.length + length])
    if not flags:
        server.add_flag = lambda text, new: root.with_entry(text, f"flags: {yaml_string(shlex.join(new))}")
    server.add_variable = lambda text, name, value: root.with_child(
        text, keys.get("environment", "environment"), f"{name}: {yaml_string(value)}", is_list=False
    )
    return server
