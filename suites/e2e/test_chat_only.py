"""For a server that has only chat. It gives no log-probabilities, so a wrong answer counts only against a control."""

import pytest

from tqconf.catalog import requirement
from tqconf.checks.text import TooWeak, assert_repeats
from tqconf.outcomes import HarnessError
from tqconf.serving import prose
from tqconf.serving.served import Served


@requirement("E2E-13")
@pytest.mark.needs("chat-only")
def test_repeats_sentences(served: Served) -> None:
    try:
        assert_repeats(served, prose.SENTENCES)
    except TooWeak as excuse:
        raise HarnessError(f"the server cannot repeat one sentence: {excuse}") from None
