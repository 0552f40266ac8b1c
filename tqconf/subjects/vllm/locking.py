"""Find out whether a build's runner locks the workspace, by letting it capture graphs for no model."""

from types import ModuleType
from typing import Any
from unittest.mock import MagicMock, patch

from vllm.v1.worker import workspace

from tqconf.core.errors import Inconclusive, describe


def _is_of_the_workspace(value: Any) -> bool:
    return value is workspace or getattr(value, "__module__", None) == workspace.__name__


def lock_as_the_runner_does(runner_module: ModuleType) -> bool:
    """Run the runner's own `capture_model` with all but the workspace mocked, and tell whether it left that locked."""
    capture_model = runner_module.GPUModelRunner.capture_model
    imported = [
        name for name, value in vars(runner_module).items() if not (name[:2] == "__" or _is_of_the_workspace(value))
    ]
    try:
        with patch.dict(vars(runner_module), {name: MagicMock() for name in imported}):
            capture_model(MagicMock())
    except Exception as error:
        raise Inconclusive(f"cannot tell whether the build's runner locks its workspace: {describe(error)}") from error
    return bool(workspace.current_workspace_manager().is_locked())
