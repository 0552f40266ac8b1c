"""Find out whether a build's runner locks the workspace, by letting it capture graphs for no model."""

import builtins
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock, patch

from vllm.v1.worker import workspace

from tqconf.outcomes.errors import Inconclusive, describe


def _can_lock(value: Any) -> bool:
    """Tell whether a value is one of the ways to the lock, under whichever name the runner has imported it."""
    ways = [workspace, workspace.lock_workspace, workspace.unlock_workspace, workspace.current_workspace_manager]
    return any(value is way for way in ways)


def lock_as_the_runner_does(runner_module: ModuleType) -> bool:
    """Run the runner's own `capture_model` with all but the lock mocked, and tell whether it left that locked."""
    capture_model = runner_module.GPUModelRunner.capture_model
    names = vars(runner_module)
    mocks = {name: MagicMock() for name, value in names.items() if not (name.startswith("__") or _can_lock(value))}
    real_import = builtins.__import__

    def mocking_import(module: str, importer: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Mock what the runner imports inside its functions, too."""
        if importer is names and module != workspace.__name__:
            return MagicMock()
        return real_import(module, importer, *args, **kwargs)

    try:
        with patch.dict(names, mocks), patch.object(builtins, "__import__", mocking_import):
            capture_model(MagicMock())
    except Exception as error:
        raise Inconclusive(f"cannot tell whether the build's runner locks its workspace: {describe(error)}") from error
    return bool(workspace.current_workspace_manager().is_locked())
