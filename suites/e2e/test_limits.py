"""What any server owes its clients, whichever model it has."""

from tqconf.canaries.vocabulary import FILLERS
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.outcomes.errors import Violation
from tqconf.outcomes.measurements import assert_at_least
from tqconf.plugin.markers import needs, requirement
from tqconf.servers.transport import Rejected
from tqconf.spec.needs import Need


@requirement("E2E-10")
@needs(Need.COMPLETIONS, Need.HTTP_SERVER, Need.MAY_CRASH, Need.KNOWN_CONTEXT)
def test_too_long_prompt_is_refused_and_the_server_lives(served: ServerUnderTest) -> None:
    server = served.connect()
    prompt = [FILLERS[i % len(FILLERS)] for i in range(served.context_length() + 16)]

    try:
        server.generate(prompt, 4)
    except Rejected:
        assert_at_least("tokens in the next answer", server.generate(prompt[:8], 4).count, 4, "crash")
    else:
        raise Violation(
            "accepts-too-much", f"a prompt of {len(prompt)} tokens was served in a context of {served.context_length()}"
        )
