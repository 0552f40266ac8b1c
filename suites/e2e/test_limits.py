"""What any server owes its clients, whichever model it has."""

import pytest

from tqconf.canaries.vocabulary import FILLERS
from tqconf.catalog import requirement
from tqconf.checks.limits import assert_at_least
from tqconf.outcomes import Violation
from tqconf.serving.served import Served
from tqconf.serving.transport import Rejected


@requirement("E2E-10")
@pytest.mark.needs("completions")
@pytest.mark.needs("server")
@pytest.mark.needs("consent")
@pytest.mark.needs("limit")
def test_too_long_prompt_is_refused_and_the_server_lives(served: Served) -> None:
    server = served.server
    prompt = [FILLERS[i % len(FILLERS)] for i in range(served.context + 16)]

    try:
        server.generate(prompt, 4)
    except Rejected:
        assert_at_least("tokens in the next answer", server.generate(prompt[:8], 4).count, 4, "crash")
    else:
        raise Violation(
            "accepts-too-much", f"a prompt of {len(prompt)} tokens was served in a context of {served.context}"
        )
