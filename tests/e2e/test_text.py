"""Who is blamed for a loop. The scripted servers stand for a model's answers, which no small model gives at will."""

import math
from types import SimpleNamespace

import pytest

from tqconf.e2e.text import assert_continued
from tqconf.e2e.text_prompts import Cloze
from tqconf.outcomes.errors import Inconclusive, Violation
from tqconf.servers.api import Reply

CLOZE = Cloze("He has two rusty anchors. He has", " two rusty anchors")


def server_whose_prefill_gives(probability):
    def generate(prompt, count, **options):
        word = " " + CLOZE.answer[len(prompt) - len(CLOZE.prompt) :].split()[0]
        return Reply(word, logprobs=[{word: math.log(probability)}])

    server, spec = SimpleNamespace(generate=generate), SimpleNamespace(is_control=False)
    return SimpleNamespace(spec=spec, connect=lambda: server, ask_control=lambda passes: None)


@pytest.mark.parametrize(
    ("word", "probability", "ending"),
    [(" rusty", 0.5, Inconclusive), (" rusty", 0.99, Violation), (" the", 0.5, Violation)],
)
def test_stutter_after_a_close_call_convicts_nobody(word, probability, ending):
    with pytest.raises(ending):
        assert_continued(server_whose_prefill_gives(probability), CLOZE, word * 20)
