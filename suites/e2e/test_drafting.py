"""Speculation that silently stops only shows as a slower server."""

from tqconf.canaries.tasks import circle_task
from tqconf.core.errors import Inconclusive
from tqconf.core.measurements import assert_at_least, note
from tqconf.e2e import text_prompts
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.plugin.markers import needs, requirement
from tqconf.spec.needs import Need


@requirement("E2E-20")
@needs(Need.SLOTS, Need.SPECULATION)
def test_every_repeat_of_a_request_drafts(served: ServerUnderTest, seed: int) -> None:
    """The repeats hit the prompt cache, which spares the model its prefill and may leave the drafter without one."""
    client = served.http_client()
    drafted = []
    prompt = circle_task(64, 0, seed).prompt if served.spec.canary else f"{text_prompts.SENTENCES[0]}\n" * 3
    for _ in range(4):
        before = client.counters()
        client.generate(prompt, 32, cached=True)
        drafted.append(client.counted_since(before).drafted)

    note("drafted tokens in each request", " ".join(map(str, drafted)))
    if drafted[0] == 0:
        raise Inconclusive("the drafter has nothing to offer for this prompt")
    assert_at_least("drafted tokens in a repeat", min(drafted), 1, "drafts-stop")
