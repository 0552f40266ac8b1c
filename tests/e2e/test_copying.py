import pytest

from tqconf.canaries.tasks import copy_task
from tqconf.core.errors import Violation
from tqconf.e2e.built_in import built_in_servers
from tqconf.e2e.copying import assert_copies
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.servers.api import Reply

TASK = copy_task(50, 8, seed=0)
STUCK, SHUFFLED = TASK.answer[:1] * 8, TASK.answer[::-1]


@pytest.mark.parametrize(
    ("answers", "symptom"),
    [
        ({"": STUCK}, "stuck-under-speculation"),
        ({"": STUCK, "-no-speculation": STUCK}, "loop"),
        ({"": SHUFFLED}, "wrong-tokens"),
        ({"": TASK.answer[:-1]}, "wrong-tokens"),
        ({"": [*TASK.answer, 20]}, "wrong-tokens"),
        ({"": STUCK, "-control": STUCK}, "wrong-without-turboquant"),
    ],
)
def test_wrong_copy_is_blamed_on_what_the_controls_show(answers, symptom):
    tested = next(spec for spec in built_in_servers(real=True) if spec.settings.speculation)

    class Recorded:
        def get(self, spec):
            self.answer = answers.get(spec.source.name.removeprefix(tested.name), TASK.answer)
            return self

        def generate(self, prompt, count, **options):
            return Reply("".join(f" t{token}" for token in self.answer))

    with pytest.raises(Violation) as caught:
        assert_copies(ServerUnderTest(Recorded(), tested), TASK)
    assert caught.value.symptom == symptom
