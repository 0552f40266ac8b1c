"""For a server that has only chat. It gives no log-probabilities, so a wrong answer counts only against a control."""

from tqconf.e2e import text_prompts
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.e2e.text import TooWeak, assert_repeats, repeats_all
from tqconf.outcomes.errors import Inconclusive
from tqconf.plugin.markers import asks_control, needs, requirement
from tqconf.spec.needs import Need


@requirement("E2E-13")
@needs(Need.CHAT_ONLY)
@asks_control(lambda case: repeats_all(case.control, text_prompts.SENTENCES))
def test_repeats_sentences(served: ServerUnderTest) -> None:
    try:
        assert_repeats(served, text_prompts.SENTENCES)
    except TooWeak as excuse:
        raise Inconclusive(f"the server cannot repeat one sentence: {excuse}") from None
