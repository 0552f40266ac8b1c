import pytest


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    """Load the plugin. pytest refuses `pytest_plugins` here when a run starts in another repository."""
    pluginmanager.import_plugin("tqconf.plugin")
