"""A pytest plugin that makes the subject say what vLLM's adapter says when one of its plugins does not load."""

from tqconf.plugin.state import RUN


def pytest_runtest_teardown(item):
    item.config.stash[RUN].subject["failed plugins"] = "mine: cannot be imported"
