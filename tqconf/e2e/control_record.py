"""Keep the control's answers, so that it need not boot again for each case that is compared with it.

Where a server and its control cannot be up together, asking the control costs two boots. So once the control is up,
it is also asked what the later cases may want to know. Any other question swaps the servers again.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.machine.gpus import Gpu
from tqconf.outcomes.errors import HarnessError, Refused, Violation

P = ParamSpec("P")
T = TypeVar("T")
Question = Callable[Concatenate[ServerUnderTest, P], T]


@dataclass(frozen=True)
class UpcomingCase:
    """What is known of a case before it runs. Its `asks_control` marker works out its questions from this."""

    served: ServerUnderTest
    control: ServerUnderTest
    seed: int
    gpu: Gpu | None
    parameters: Mapping[str, Any]
    text: str  # on which quality is measured


def recorded(question: Question[P, T]) -> Question[P, T]:
    """Like `functools.cache`, but only for a control, and a failure is kept too. Other servers are asked each time."""
    answers: dict[Hashable, T | Exception] = {}

    @wraps(question)
    def ask(server: ServerUnderTest, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if not server.spec.is_control:
            return question(server, *args, **kwargs)
        key = server, *args, *kwargs.items()
        if key not in answers:
            try:
                answers[key] = question(server, *args, **kwargs)
            except (Violation, Refused, HarnessError) as failure:
                answers[key] = failure
        if isinstance(answer := answers[key], Exception):
            raise answer
        return answer

    return ask
