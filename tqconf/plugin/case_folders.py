"""The folders that a run's cases come from: `suites/`, and the user's own.

A case's id starts with its folder's name, so it is the same on each machine and from any working folder.
"""

import importlib.util
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest

from tqconf.paths import OWN_CASES_FILE, ROOT, SUITES, own_folder_of
from tqconf.report.model import LAYERS, SAVED_SUFFIX
from tqconf.spec.catalog import Requirement, requirements
from tqconf.text.bad_input import BadInput
from tqconf.text.user_files import Section, parse_yaml, read_text, validate

_OUR_IDS = re.compile(r"(KER|ENG|E2E)-.*", re.IGNORECASE)


class _OwnRequirement(Section):
    must: str
    reason: str = ""
    optional: bool = False


class _OwnCasesFile(Section):
    requirements: dict[str, _OwnRequirement] = {}  # noqa: RUF012


def _requirements_in(file: Path) -> dict[str, Requirement]:
    data = parse_yaml(read_text(file, may_be_empty=True), file) or {}
    entries = validate(_OwnCasesFile, data, file).requirements
    if taken := next(filter(_OUR_IDS.fullmatch, entries), None):
        raise BadInput(f"{file}: ids such as {taken} belong to the suite. Choose a prefix of your own, such as FORK-")
    return {id: Requirement(id, entry.must, entry.reason, entry.optional) for id, entry in entries.items()}


def _folder_of(path: Path) -> Path | None:
    return SUITES if path.is_relative_to(SUITES) else own_folder_of(path)


@dataclass(frozen=True)
class CaseFolders:
    own: dict[str, Path]  # by name
    named: list[str]  # the folders, files and cases that the arguments name, as ids spell them

    @classmethod
    def of(cls, config: pytest.Config) -> "CaseFolders | None":
        """Read the arguments, and make ids in them work from any folder. None if they name only other tests."""
        is_tqconf_run = config.getoption("noconftest")
        here = config.invocation_params.dir
        is_in_own_folder = not is_tqconf_run and any(own_folder_of(here / argument) for argument in config.args)
        if config.args_source is not pytest.Config.ArgsSource.ARGS and not is_in_own_folder:
            config.args = ["suites"]
        arguments = []
        for file, colons, case in (argument.partition("::") for argument in config.args):
            path = (ROOT / file if Path(file).parts[:1] == ("suites",) else here / file).resolve()
            arguments.append((SUITES if path == ROOT else path, colons + case))
        outside = [path for path, _ in arguments if not _folder_of(path)]
        if len(outside) == len(arguments) and not is_tqconf_run:
            return None
        if outside:
            own = f"For a folder of your own cases, put a file {OWN_CASES_FILE} into it, which may be empty"
            raise BadInput(f"{outside[0]} is not a conformance case: their ids start with suites/. {own}")
        folders = {SUITES.name: SUITES}
        for folder in filter(None, (_folder_of(path) for path, _ in arguments)):
            if folders.setdefault(folder.name, folder) != folder:
                raise BadInput(f"rename {folder}: ids start with a folder's name, and another folder has this one")
        config.args = [f"{path}{case}" for path, case in arguments]
        named = [f"{id_of(path)}{case}" for path, case in arguments]
        own_folders = {name: folder for name, folder in folders.items() if folder != SUITES}
        return cls(own_folders, [] if SUITES.name in named and not own_folders else named)

    def load(self, config: pytest.Config) -> None:
        """Add the own folders' requirements to the suite's, and their fixtures where pytest has not."""
        for name, folder in self.own.items():
            for id, requirement in _requirements_in(folder / OWN_CASES_FILE).items():
                if requirements().setdefault(id, requirement) != requirement:
                    raise BadInput(f"{folder / OWN_CASES_FILE}: another folder of this run defines {id} differently")
            conftest = folder / "conftest.py"
            if config.getoption("noconftest") and conftest.is_file():
                spec = importlib.util.spec_from_file_location(f"{name}.conftest", conftest)
                assert spec
                assert spec.loader
                module = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(module)
                config.pluginmanager.register(module)

    def files(self) -> Iterator[Path]:
        """Yield each file that has cases."""
        yield from sorted(SUITES.glob("*/test_*.py"))
        for folder in self.own.values():
            yield from sorted([*folder.rglob("test_*.py"), *folder.rglob(f"*{SAVED_SUFFIX}")])

    def as_typed(self) -> dict[str, str]:
        """Return the way to each own folder from the working folder, for commands that rerun a case."""
        return {name: os.path.relpath(folder) for name, folder in self.own.items()}


def id_of(path: Path) -> str:
    folder = _folder_of(path := path.resolve())
    if folder is None:
        raise pytest.UsageError(f"{path} is a link that leads out of its folder of cases: put a copy in its place")
    return path.relative_to(folder.parent).as_posix()


def module_of(path: Path, parent: pytest.Collector) -> pytest.Module:
    """Return the collector of a file's cases. A saved failure of traffic gets the one case that replays it."""
    id = id_of(path)
    module = pytest.Module.from_parent(parent, path=path, nodeid=id)
    if path.name.endswith(SAVED_SUFFIX):
        module.obj = importlib.import_module("tqconf.plugin.replaying")
    elif id.split("/")[1] not in LAYERS:
        raise pytest.UsageError(f"{path}: a case's folder tells its layer, so move this file into {', '.join(LAYERS)}")
    return module


def is_own(item: pytest.Item) -> bool:
    return not item.nodeid.startswith(f"{SUITES.name}/")


CASE_FOLDERS = pytest.StashKey[CaseFolders]()
