"""The hybrid canary copies its prompt. Every token has one right answer, by a wide margin."""

import pytest

from tqconf.catalog import requirement
from tqconf.checks.copying import assert_copies
from tqconf.checks.limits import assert_at_least, note
from tqconf.serving.canary import copy_task
from tqconf.serving.settings import ServerSettings
from tqconf.subjects.api import Servers

TOKENS = 128
CONTEXTS = [200, 2000, pytest.param(12_000, marks=pytest.mark.gpu)]  # the last takes two chunks
PRESETS = ["4bit_nc", *(pytest.param(preset, marks=pytest.mark.slow) for preset in ("k8v4", "k3v4_nc", "3bit_nc"))]
needs_server = pytest.mark.needs("server")


@requirement("E2E-1")
@pytest.mark.parametrize("context", CONTEXTS)
@pytest.mark.parametrize("speculation", [None, pytest.param("mtp", marks=needs_server)])
def test_control_copies(servers: Servers, seed: int, speculation: str | None, context: int) -> None:
    assert_copies(servers, ServerSettings(None, speculation), copy_task(context, TOKENS, seed))


@requirement("E2E-2")
@pytest.mark.parametrize("context", CONTEXTS)
@pytest.mark.parametrize("preset", PRESETS)
def test_copies(servers: Servers, seed: int, preset: str, context: int) -> None:
    assert_copies(servers, ServerSettings(preset), copy_task(context, TOKENS, seed))


@requirement("E2E-3")
@needs_server
@pytest.mark.parametrize("context", CONTEXTS)
@pytest.mark.parametrize("speculation", ["mtp"])
@pytest.mark.parametrize("preset", PRESETS)
def test_copies_under_speculation(servers: Servers, seed: int, preset: str, speculation: str, context: int) -> None:
    settings = ServerSettings(preset, speculation)

    assert_copies(servers, settings, copy_task(context, TOKENS, seed))

    proposed, accepted = servers.get(settings).draft_counts()
    note("drafts accepted so far", f"{accepted} of {proposed}")
    assert_at_least("accepted drafts", accepted, 1, "no-speculation")
    assert_at_least("rejected drafts", proposed - accepted, 1, "no-speculation")
