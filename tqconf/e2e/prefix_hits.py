"""Check that each repeat of a prompt finds in the prefix cache what a correct server keeps of it."""

import os

from tqconf.canaries.tasks import copy_task, short_task
from tqconf.e2e.copying import require_prefix_cache
from tqconf.e2e.server_under_test import ServerUnderTest
from tqconf.outcomes.blame import blame_by_control
from tqconf.outcomes.errors import Inconclusive, NotApplicable, Violation
from tqconf.outcomes.measurements import assert_at_least, note

PROMPTS = 5  # that have to fall short alike
ANSWER_TOKENS = 8
CHANCE_TOKENS = 16  # that a new prompt may share with an earlier one
STATE_BLOCK = 256  # tokens: no smaller block is as large as a recurrent state
REPEATS = ("second", "third")


def block_tokens(served: ServerUnderTest) -> int | None:
    """Return the distance between the places at which a hit can end, if the server's own figure is sure to be that.

    A server reports its smallest block, and sliding layers or a drafter of its own can have a smaller one than the
    rest. llama-server has no blocks: it keeps every key, but other layers only at checkpoints.
    """
    block = served.connect().info().block_tokens or 1
    if served.canary.kind == "dense":
        return block
    has_one_block = served.canary.family.is_recurrent and served.settings.speculation in (None, "ngram", "mtp")
    return block if has_one_block and block >= STATE_BLOCK else None


def least_hit(length: int, block: int | None, *, speculates: bool) -> int:
    """Return how many tokens of a repeated prompt a correct server reuses.

    It computes the last token again, and with it the rest of that token's block. A drafter may need one more block.
    A block counts as at least an eighth of the prompt, which leaves room for groups of layers with unlike blocks. If
    its size is not known, any hit is at least one block, and so at least the share that one block has beside those.
    """
    dropped = 2 if speculates else 1
    return (length - 1) // (dropped + 1) if block is None else length - 1 - dropped * max(block, length // 8)


def _hits_of_repeats(served: ServerUnderTest, length: int, seed: object, others: int) -> tuple[int, int] | None:
    """Send a new prompt three times, and return the hits of its repeats. Return None if others' hits were counted.

    So many other requests come before the second send, so that replicas or slots which take turns get it in turn.
    """
    client, prompt = served.http_client(), copy_task(length, ANSWER_TOKENS, seed).prompt

    def send() -> int:
        before = client.counters()
        client.generate(prompt, ANSWER_TOKENS, cached=True)
        return client.counted_since(before).cached

    cold = send()
    for other in range(others):
        client.generate(short_task(3, (seed, other)).prompt, 1)
    second, third = send(), send()
    is_own = 0 <= cold <= CHANCE_TOKENS and all(0 <= hit <= length for hit in (second, third))
    return (second, third) if is_own else None


def _assert_own_hits(served: ServerUnderTest, length: int, seed: object) -> None:
    """Pass once each repeat has hit for some prompt. Other clients evict by chance, so only a steady loss fails."""
    least = least_hit(length, block_tokens(served), speculates=bool(served.settings.speculation))
    if least <= 0:
        raise NotApplicable(f"a prompt of {length} tokens has too few blocks for a hit")
    is_running = isinstance(served.spec.source, str)
    salt = os.urandom(8).hex() if is_running else ""  # it may still have an earlier run's prompts
    seen = []
    for index in range(max(PROMPTS, served.settings.gpus)):
        seen.append(_hits_of_repeats(served, length, (seed, salt, index), others=index))
        best = [max(hits) for hits in zip(*filter(None, seen), strict=True)]
        if best and min(best) >= least:
            note("tokens that the second and third send found in the prefix cache", f"{best[0]} and {best[1]}")
            return
    if None in seen or len(set(seen)) > 1:
        raise Inconclusive(
            "the hits of repeated prompts vary: do other clients use the server? Test it when it is idle"
        )
    if not any(best) and (is_running or block_tokens(served) is None):
        raise Inconclusive("no repeat of a prompt hit the prefix cache: is it off, full, or without checkpoints?")
    hint = f"the prompt has {length} tokens, and {len(seen)} prompts all got {best[0]} and then {best[1]}"
    for repeat, hit in zip(REPEATS, best, strict=True):
        assert_at_least(f"tokens that a prompt's {repeat} send reuses", hit, least, "prefix-hit-lost", hint)


def assert_repeats_hit(served: ServerUnderTest, length: int, seed: object) -> None:
    """Check the hit of the second and of the third send. A failure says whether the control shares it."""

    def passes(control: ServerUnderTest) -> bool | None:
        try:
            _assert_own_hits(control, length, seed)
        except (Violation, NotApplicable) as failure:
            return False if isinstance(failure, Violation) else None
        return True

    require_prefix_cache(served)
    try:
        _assert_own_hits(served, length, seed)
    except Violation as violation:
        if violation.symptom != "prefix-hit-lost":
            raise
        raise blame_by_control(violation, control_passes=served.ask_control(passes)) from None
