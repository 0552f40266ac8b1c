"""What the services of a compose file share: the project's variables, its name, and which files it consists of."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from tqconf.recipes.launch_files.context import LaunchFileContext, refusal
from tqconf.recipes.launch_files.env_files import read_env_file
from tqconf.recipes.launch_files.word_lists import Interpolator
from tqconf.recipes.launch_files.yaml_tree import Entry

GIVE_IT_WHOLE = "give what `docker compose config` prints, or the server's log"
_DEFAULT_NAME = re.compile(r"(docker-)?compose\.ya?ml")
_OVERRIDE_NAME = re.compile(r"(docker-)?compose\.override\.ya?ml")
_PLAIN_NUMBER = re.compile(r"0|-?[1-9]\d{0,17}")
_PLAIN_DECIMAL = re.compile(r"([1-9]\d{0,5}\.|0\.(?!0000\d))\d{1,8}")


@dataclass(frozen=True)
class Project:
    file_context: LaunchFileContext
    root: Entry
    folder: Path
    name: str
    variables: dict[str, str]  # of the caller, and of .env

    @classmethod
    def of(cls, file_context: LaunchFileContext, root: Entry) -> "Project":
        folder = Path(os.path.abspath(file_context.path)).parent
        dotenv: dict[str, str] = {}
        if (folder / ".env").is_file():  # compose reads it twice, and sets its own variables in between
            first = read_env_file(file_context, folder / ".env", os.environ.get)
            own = {name: value for name, value in first.items() if name.startswith("COMPOSE_")}
            dotenv = read_env_file(file_context, folder / ".env", (own | dict(os.environ)).get)
        variables = file_context.supplied.over(dotenv | dict(os.environ))
        _check_is_whole(folder / file_context.path.name, root, variables)
        written = Interpolator(file_context, variables.get).text(root.text_at("name") or "", root.where)
        name = variables.get("COMPOSE_PROJECT_NAME") or written or folder.name
        name = re.sub("[^a-z0-9_\U00100000-\U0010ffff-]", "", name.lower()).lstrip("_-")
        return cls(file_context, root, folder, name, variables | {"COMPOSE_PROJECT_NAME": name})

    def path(self, text: str) -> Path:
        return Path(os.path.normpath(self.folder / os.path.expanduser(text)))


def _check_is_whole(path: Path, root: Entry, variables: dict[str, str]) -> None:
    """Refuse a file that `docker compose up` would not read by itself, with its `.env`."""
    if included := root.get("include"):
        raise refusal(f"{included.where}: it includes other files", GIVE_IT_WHOLE)
    for name in ("COMPOSE_ENV_FILES", "COMPOSE_DISABLE_ENV_FILE"):
        if variables.get(name):
            raise refusal(f"{name} changes where compose takes its variables from", GIVE_IT_WHOLE)
    if _OVERRIDE_NAME.fullmatch(path.name):
        raise refusal("compose merges it into another file", GIVE_IT_WHOLE)
    is_default = _DEFAULT_NAME.fullmatch(path.name)
    if listed := variables.get("COMPOSE_FILE"):
        files = [Path(name).name for name in listed.split(variables.get("COMPOSE_PATH_SEPARATOR") or ":")]
        if files != [path.name] and (is_default or path.name in files):
            others = ", ".join(name for name in files if name != path.name)
            raise refusal(f"COMPOSE_FILE makes compose read {others or 'other files'}", GIVE_IT_WHOLE)
    elif is_default:
        for other in sorted(path.parent.glob("*compose.override.y*ml")):
            if _OVERRIDE_NAME.fullmatch(other.name):
                raise refusal(f"compose merges {other.name} into it", GIVE_IT_WHOLE)


@dataclass(frozen=True)
class Service:
    project: Project
    entry: Entry
    expand: Interpolator

    def text(self, entry: Entry | None) -> str | None:
        """Return a value with its variables put in. Compose spells a number or a boolean in its own way."""
        if entry is None:
            return None
        if entry.is_string or _PLAIN_NUMBER.fullmatch(entry.text):
            return self.expand.text(entry.text, entry.where)
        if entry.text.lower() in ("true", "false"):
            return entry.text.lower()
        if _PLAIN_DECIMAL.fullmatch(entry.text):
            return entry.text.rstrip("0").removesuffix(".")
        return self.project.file_context.unknown(f"{entry.where}: compose rewrites this value unless it is in quotes")

    def texts(self, entry: Entry | None) -> list[str]:
        """Return the strings of a key that takes one, or a list."""
        return [self.text(item) or "" for item in entry.one_or_more] if entry else []

    def is_on(self, entry: Entry | None) -> bool:
        return (self.text(entry) or "").lower() in ("true", "yes", "on", "y")
