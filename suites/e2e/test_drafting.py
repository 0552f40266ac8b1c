"""Speculation that silently stops only shows as a slower server."""

from tqconf.canaries.tasks import circle_task, copy_task
from tqconf.e2e import text_prompts
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.outcomes.errors import Inconclusive
from tqconf.outcomes.measurements import assert_at_least, note
from tqconf.plugin.markers import needs, requirement
from tqconf.servers.api import Counters
from tqconf.spec.needs import Need


def assert_drafter_has_the_cached_prompt(served: ServerUnderTest, seed: int) -> None:
    """Fail if drafts go wrong after a hit. The answer lies only in the prompt, so a drafter needs all of that."""
    client = served.http_client()
    task = copy_task(min(64, served.context_length() - 40), 32, (seed, "drafter"))

    def ask(*, cached: bool) -> Counters:
        before = client.counters()
        client.generate(task.prompt, len(task.answer), cached=cached, id_slot=0)
        return client.counted_since(before)

    cold = ask(cached=False)
    client.generate(task.prompt[:-1], 1, id_slot=0)  # a recurrent state cannot go back, so the hit has to end here
    warm = ask(cached=True)

    note("share of drafts accepted", f"{cold.accepted} of {cold.drafted} cold, {warm.accepted} of {warm.drafted} warm")
    if warm.cached < len(task.prompt) // 2:
        raise Inconclusive("the server computed the prompt anew, so its drafter was not tried after a hit")
    # Greedy drafts are the same in both, but a server may adapt how many it makes. So half of the share will do too.
    if warm.accepted and warm.accepted / warm.drafted >= cold.accepted / max(cold.drafted, 1) / 2:
        return
    if 0 < warm.drafted < len(task.answer) // 2 and warm.accepted < cold.accepted // 2:
        raise Inconclusive(f"the server chose to draft only {warm.drafted} tokens after the hit, too few to judge")
    assert_at_least("accepted drafts after a prompt-cache hit", warm.accepted, cold.accepted // 2, "drafts-stop")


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
    if served.spec.canary and served.settings.speculation != "ngram" and served.settings.caches_prefixes:
        assert_drafter_has_the_cached_prompt(served, seed)
