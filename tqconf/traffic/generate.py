"""Draw schedules. Hypothesis draws the shapes of conversations, and the styles then take turns to dress them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, cycle
from random import Random
from typing import Any

from hypothesis import given
from hypothesis import strategies as st

from tqconf.canaries.link_tasks import idle_task
from tqconf.canaries.tasks import short_task
from tqconf.canaries.vocabulary import DICE
from tqconf.spec.properties import check_property
from tqconf.traffic import styles
from tqconf.traffic.check import DRAFTED_ANSWER
from tqconf.traffic.profile import Profile
from tqconf.traffic.prompts import MOST_TURNS, Turn, prompt_of
from tqconf.traffic.schedule import Fields, Request, Schedule, Session
from tqconf.traffic.styles import Style

Conversation = list[tuple[Turn, ...]]  # the turns of each request's prompt
LONGEST_ALONE = 32768
FAST_REPEATS = 4  # times as many requests go to a fast server


def _counts(profile: Profile) -> list[int]:
    counts = [12, 24, 48, 150] if profile.is_fast else [10, 12, 16]
    return [count for count in counts if 8 * count < profile.longest] or [8]


def _ends(profile: Profile) -> list[int]:
    """Return the lengths near which prompts end: a few tokens, or an edge of a block or of a chunk."""
    blocks = [1, 1, 2, 3] if profile.block > 64 else [3, 4, 8, 16, 33]
    ends = [48, *(profile.block * number for number in blocks)]
    if profile.is_fast:
        ends += [profile.chunk, profile.longest // 4 // profile.block * profile.block]
    return [end for end in ends if end < profile.longest // 3] or [0]


@st.composite
def _conversations(draw: st.DrawFn, profile: Profile, seed: int) -> Conversation:
    """Draw a conversation that grows, repeats or branches. Its seeds are few, so others often begin as it does."""
    of_links = profile.has_links and draw(st.booleans())

    def turn(after: Sequence[Turn], *, asks: bool = True) -> Turn:
        count = draw(st.sampled_from(_counts(profile)))
        edge = draw(st.sampled_from(_ends(profile)))
        start = sum(-(-one.end // profile.block) * profile.block for one in after[-1:])
        offset = draw(st.sampled_from([-count // 2, -count, -3, -2, -1, 0, 1, 2, 5]))  # decoding often crosses the edge
        recalls = bool(after) and draw(st.booleans())
        return Turn(seed + draw(st.integers(0, 3)), start + edge + offset, count, of_links, recalls, asks)

    system = Turn(seed, _ends(profile)[-1] + 7, _counts(profile)[0], of_links, asks=False)
    turns: tuple[Turn, ...] = (system,) if draw(st.booleans()) else ()
    conversation = [(*turns, turn(turns))]
    for move in draw(st.lists(st.sampled_from(["grow", "grow", "repeat", "branch"]), max_size=2)):
        turns = conversation[-1]
        if move == "branch" or (move == "grow" and len(turns) == MOST_TURNS):
            turns = turns[:-1]
        conversation.append(turns if move == "repeat" else (*turns, turn(turns)))
    return conversation


def _draw_conversations(profile: Profile, seed: int, number: int) -> list[Conversation]:
    drawn: list[Conversation] = []

    @given(_conversations(profile, seed))
    def keep(conversation: Conversation) -> None:
        drawn.append(conversation)

    check_property(keep, examples=3 * number, seed=seed)
    return Random(seed).sample(drawn, len(drawn))  # the first are the simplest


def _request(*turns: Turn, **fields: Any) -> Request:
    return Request(*prompt_of(turns), Fields(**fields))


def _suits(request: Request, profile: Profile) -> bool:
    """Tell whether the server takes these fields, and has room for the request or has to refuse it."""
    has_room = len(request.context) + request.max_tokens <= profile.longest or len(request.context) >= profile.context
    return has_room and request.fields.given().keys() <= profile.fields


def mixed(profile: Profile, seed: int, chosen: Sequence[Style]) -> Schedule:
    """Return conversations among which each style comes once, or several times for a fast server."""
    random = Random(seed)
    waiting = list(chosen) * (FAST_REPEATS if profile.is_fast else 1)
    random.shuffle(waiting)
    sessions = []
    for conversation in cycle(_draw_conversations(profile, seed, len(waiting))):
        session = []
        for turns in conversation[: len(waiting)]:
            request = _request(*turns, stream=random.random() < 0.7)
            if len(request.prompt) + max(request.max_tokens, styles.MOST_THROWS) > profile.longest:
                request = _request(Turn(seed, 0, _counts(profile)[0]))
            styled = waiting.pop()(request, random, profile)
            if _suits(styled, profile):
                session.append(replace(styled, wait_seconds=random.choice([0, 0, 0, 0.02, 0.1])))
        sessions += [session] if session else []
        if not waiting:
            break
    return Schedule(sessions, clients=profile.at_once + 2)  # so that some have to wait


def alone(profile: Profile, seed: int) -> Schedule:
    """Return requests that go one by one, since only then do the server's counters say what each of them got."""
    random = Random(seed)
    count = min(DRAFTED_ANSWER, profile.longest // 4)
    first = Turn(
        seed, min(max(4 * profile.block, 200) + random.randrange(16), profile.longest // 2), 8, profile.has_links
    )
    second = Turn(seed, first.end + 40, 8, profile.has_links, recalls=True)
    longest = min(profile.longest, LONGEST_ALONE)
    long = _request(Turn(seed + 2, longest - count, count))  # with its answer, it may fill the context exactly
    session = [
        *(Request(list(DICE), 6, Fields(temperature=1.0, seed=seed)) for _ in range(2)),
        *(_request(first), _request(first, stream=True), _request(first, second)),
        *(_request(first, cache_salt=salt) for salt in "ab"),
        _request(Turn(seed + 1, 0, count)),
        long,
    ]
    if profile.can_run_short:  # evict the first prompts and the end of the long one, and then ask for them again
        rest = profile.cache_tokens - 2 * longest // 3
        others = -(-rest // longest)
        session += [_request(Turn(seed + 3 + index, rest // others - 8, 8)) for index in range(others)]
        session += [replace(long, max_tokens=8), _request(first, second)]
    return Schedule([[request for request in session if _suits(request, profile)]])


def short_prompts(profile: Profile, seed: int) -> Schedule:
    """Return prompts as short as a step, which join a request that is decoding."""
    running = _request(Turn(seed, 0, min(300 if profile.is_fast else 40, profile.longest // 3)), stream=True)
    lengths = [1, 1, 1, *range(2, min(profile.drafts, 4) + 3)]
    tasks = [idle_task(length) if profile.has_links else short_task(length, seed) for length in lengths]
    joining = [Request(task.prompt, 4) for task in tasks]
    scored = styles.scored_prompt(_request(Turn(seed, 70 if profile.block <= 64 else 24, 8)), Random(seed), profile)
    joining += [scored, replace(scored)] if _suits(scored, profile) else []  # the second finds the first cached
    return Schedule([[running], [replace(joining[0], wait_seconds=0.05), *joining[1:]]], clients=2)


def sharing(profile: Profile, seed: int) -> Schedule:
    """Return requests that bring one new prefix at once, so that one may find what another has yet to write."""
    random = Random(seed)
    sessions = []
    for blocks in (1, 2):
        end = min(blocks * max(profile.block, 64) + random.randint(40, 60), profile.longest // 2)
        turn = Turn(seed + blocks, end + profile.block // 2, 8, profile.has_links)
        sessions.append([styles.siblings(_request(turn), random, profile)])
    system = replace(turn, seed=seed, asks=False)
    sessions += [
        [_request(system, replace(turn, seed=seed + own, end=turn.end + 30, recalls=True))] for own in range(3)
    ]
    return Schedule([session for session in sessions if _suits(session[0], profile)], clients=len(sessions))


def crowded(profile: Profile, seed: int) -> Schedule:
    """Return long requests that nearly fill the cache, and short ones for the rest. Then all of them need more."""
    random = Random(seed)
    count = 320 if profile.is_fast else 36
    long = -(-profile.cache_tokens // (profile.context - count))
    short = [-(-3 * count // profile.block)] * min(profile.at_once - long, 8 if profile.is_fast else 3)
    free = profile.cache_tokens // profile.block - sum(short) - random.randint(0, 1)
    sessions: list[Session] = []
    for index, blocks in enumerate([(free + each) // long for each in range(long)] + short):
        end = min(blocks * profile.block - random.randint(count // 4, count // 2), profile.context - count)
        of_links = profile.has_links and random.random() < 0.5
        request = _request(Turn(seed + index, end, count, of_links), stream=True)
        if index >= long:  # these are the first to be preempted, and have to find their settings again afterwards
            style = random.choice(
                [styles.plain, styles.plain, styles.penalty_against_bias, styles.grammar, styles.logprobs]
            )
            styled = style(request, random, profile)
            request = replace(styled if _suits(styled, profile) else request, wait_seconds=0.3)
        sessions.append([request])
    return Schedule(sessions, clients=len(sessions))


def seeds(seed: int) -> Iterator[int]:
    """Yield a seed for each schedule of a run. They lie far apart, since a schedule also uses the next few."""
    return (Random(f"{seed} {number}").randrange(2**31) for number in count())
