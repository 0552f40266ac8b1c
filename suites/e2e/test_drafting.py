"""Speculation that silently stops only shows as a slower server."""

import pytest

from tqconf.canaries.tasks import circle_task
from tqconf.catalog import requirement
from tqconf.checks.limits import assert_at_least, note
from tqconf.outcomes import Refused
from tqconf.serving import prose
from tqconf.serving.served import Served


@requirement("E2E-20")
@pytest.mark.needs("llama")
@pytest.mark.needs("speculation")
def test_every_repeat_of_a_request_drafts(served: Served, seed: int) -> None:
    """The repeats hit the prompt cache, which spares the model its prefill and may leave the drafter without one."""
    client, drafted = served.client, []
    prompt = circle_task(64, 0, seed).prompt if served.setup.canary else f"{prose.SENTENCES[0]}\n" * 3
    for _ in range(4):
        before = client.counters().drafted
        client.generate(prompt, 32, cached=True)
        drafted.append(client.counters().drafted - before)

    note("drafted tokens in each request", " ".join(map(str, drafted)))
    if drafted[0] == 0:
        raise Refused("the drafter has nothing to offer for this prompt")
    assert_at_least("drafted tokens in a repeat", min(drafted), 1, "drafts-stop")
