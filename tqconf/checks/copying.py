"""Did the served canary copy its prompt? If not, is TurboQuant to blame?"""

from dataclasses import replace

from tqconf.checks.limits import assert_at_least
from tqconf.serving.canary import CopyTask
from tqconf.serving.settings import ServerSettings
from tqconf.subjects.api import Servers


def _copies(servers: Servers, settings: ServerSettings, task: CopyTask) -> bool:
    return servers.get(settings).complete(task.prompt, len(task.answer)) == task.answer


def _diagnose(servers: Servers, settings: ServerSettings, task: CopyTask, tokens: list[int]) -> tuple[str, str]:
    if settings.preset is None or not _copies(servers, settings.control, task):
        return "wrong-without-turboquant", "an unquantized cache gets it wrong, so this is not TurboQuant's fault"
    # The first token comes from prefill. With no context, the canary can only repeat what it has just said.
    stuck = tokens[:1] == task.answer[:1] and len(set(tokens)) <= 2
    if settings.speculation and stuck and _copies(servers, replace(settings, speculation=None), task):
        return "stuck-under-speculation", "it repeats one token, but is right without speculation and when unquantized"
    return "wrong-tokens", "an unquantized cache gets it right"


def assert_copied(servers: Servers, settings: ServerSettings, task: CopyTask, tokens: list[int]) -> None:
    right = sum(got == wanted for got, wanted in zip(tokens, task.answer, strict=False))
    diagnosis = _diagnose(servers, settings, task, tokens) if right < len(task.answer) else ()
    assert_at_least("right tokens", right, len(task.answer), *diagnosis)


def assert_copies(servers: Servers, settings: ServerSettings, task: CopyTask) -> None:
    assert_copied(servers, settings, task, servers.get(settings).complete(task.prompt, len(task.answer)))
