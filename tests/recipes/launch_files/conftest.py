import pytest


@pytest.fixture(autouse=True)
def _without_the_users_variables(monkeypatch):
    """Launch files take these from the environment."""
    for name in ("CACHE", "WEIGHTS", "SERVER", "DRAFTING", "MODEL", "KV", "EAGER", "UNSET", "SEQS", "MAX_SEQS", "MORE"):
        monkeypatch.delenv(name, raising=False)
