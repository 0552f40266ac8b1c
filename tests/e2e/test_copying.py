from dataclasses import replace
from types import SimpleNamespace

import pytest

from tqconf.canaries.tasks import copy_task
from tqconf.e2e import copying
from tqconf.e2e.built_in import ballast_server, built_in_servers
from tqconf.e2e.copying import assert_copies
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.outcomes.errors import Inconclusive, Violation
from tqconf.servers.api import Reply
from tqconf.servers.server_spec import ServerSource
from tqconf.spec.needs import Need

TASK = copy_task(50, 8, seed=0)
STUCK, SHUFFLED = TASK.answer[:1] * 8, TASK.answer[::-1]


class Scripted(ServerSource):
    """Servers whose answers go by what each one's name adds to that of the tested server."""

    def __init__(self, tested, task, answers):
        self._tested, self._task, self._answers = tested, task, answers
        self.asked = []

    def get(self, spec):
        self.asked.append(spec.source.name.removeprefix(self._tested.name))
        return self

    def generate(self, prompt, count, **options):
        return Reply("".join(f" t{token}" for token in self._answers.get(self.asked[-1], self._task.answer)))


def symptom_of(task, answers):
    """Return how a server that speculates fails."""
    tested = next(spec for spec in built_in_servers(real=True) if spec.settings.speculation)

    with pytest.raises(Violation) as caught:
        assert_copies(ServerUnderTest(Scripted(tested, task, answers), tested), task)
    return caught.value.symptom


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
    assert symptom_of(TASK, answers) == symptom


def test_answer_that_an_unknown_context_may_have_cut_is_not_judged():
    tested = built_in_servers(real=True)[0]
    tested = replace(tested, features=tested.features - {Need.KNOWN_CONTEXT})
    server = SimpleNamespace(generate=lambda *_: Reply("".join(f" t{token}" for token in TASK.answer[:-1])))

    with pytest.raises(Inconclusive, match="does not tell its context"):
        assert_copies(ServerUnderTest(SimpleNamespace(get=lambda spec: server), tested), TASK)


@pytest.mark.parametrize(("fit", "times_asked"), [(True, 3), (False, 1)])
def test_servers_that_take_turns_boot_only_for_the_first_answer_that_is_stuck(monkeypatch, fit, times_asked):
    tested = ballast_server(1024, "mtp")
    servers = Scripted(tested, TASK, {"": STUCK})
    monkeypatch.setattr(servers, "fit_together", lambda *specs: fit)
    monkeypatch.setattr(copying, "_known_to_be_stuck", set())

    for _ in range(3):
        with pytest.raises(Violation) as caught:
            assert_copies(ServerUnderTest(servers, tested), TASK)
        assert caught.value.symptom == "stuck-under-speculation"

    assert servers.asked.count("-no-speculation") == times_asked


def test_wrong_answer_of_one_token_is_no_loop():
    assert symptom_of(copy_task(50, 1, seed=0), {"": TASK.answer[-1:]}) == "wrong-tokens"


def test_control_that_is_right_in_one_batch_by_chance_does_not_convict_turboquant(monkeypatch):
    tested = built_in_servers(real=True)[0]
    answers = {tested.name: iter([SHUFFLED]), "control": iter([TASK.answer, SHUFFLED])}

    def joining(name, tasks):
        return [Reply("".join(f" t{token}" for token in next(answers[name])))]

    monkeypatch.setattr(copying, "joining", joining)

    class Named(ServerSource):
        def get(self, spec):
            return spec.name

    with pytest.raises(Violation) as caught:
        assert_copies(ServerUnderTest(Named(), tested), TASK, send=joining)
    assert caught.value.symptom == "wrong-without-turboquant"
