"""pytest loads this module wherever the suite is installed. It brings in the plugin only for a folder of own cases."""

from pathlib import Path
from typing import NoReturn

import pytest

from tqconf.paths import own_folder_of

PLUGIN = "tqconf.plugin"


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    named = early_config.known_args_namespace.file_or_dir or early_config.getini("testpaths") or ["."]
    if any(own_folder_of(Path(argument.partition("::")[0]).resolve()) for argument in named):
        early_config.pluginmanager.import_plugin(PLUGIN)


class _PassedOver(pytest.Directory):
    def collect(self) -> NoReturn:
        pytest.skip(f"conformance cases need a run of their own: pytest {self.path}")


def pytest_collect_directory(path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    """Skip a folder of own cases that pytest meets among other tests."""
    if own_folder_of(path) == path and not parent.config.pluginmanager.has_plugin(f"{PLUGIN}.fixtures"):
        return _PassedOver.from_parent(parent, path=path)
    return None
