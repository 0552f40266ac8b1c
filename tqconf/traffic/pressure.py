"""The kinds of schedule that run a server short of cache, or of places."""

from dataclasses import replace
from random import Random

from tqconf.canaries.vocabulary import DICE, FILLERS
from tqconf.traffic import styles
from tqconf.traffic.check_order import LAG_SECONDS
from tqconf.traffic.generate import request_of, suits
from tqconf.traffic.profile import Profile
from tqconf.traffic.prompts import Turn
from tqconf.traffic.schedule import Fields, Request, Schedule, Session

MOST_FLOODING = 3000  # tokens of an answer, for which a turn has enough words


def crowded(profile: Profile, seed: int, style: styles.Style) -> Schedule:
    """Return long requests that nearly fill the cache, and short ones for the rest. Then all of them need more.

    The short ones come last, so they are preempted. Plain ones soon are, and any others once they have filled a block.
    """
    random = Random(seed)
    late = style is not styles.plain
    by_priority = profile.policy == "priority" and not late
    count = 320 if profile.is_fast else 60
    head_start, step = (
        (0.1, 0.005) if profile.is_fast else (0.3, 0.02)
    )  # seconds, within which the long ones must not end
    long = -(-profile.cache_tokens // (profile.context - count))
    least = 2 if style is styles.uncached else 1  # blocks. A hybrid then computes such a prompt again in two chunks.
    short = [max(-(-3 * count // profile.block), least)] * min(profile.at_once - long, 8)
    free = profile.cache_tokens // profile.block - sum(short) - (len(short) if late else 0) - random.randint(0, 1)
    sessions: list[Session] = []
    for index, blocks in enumerate([(free + each) // long for each in range(long)] + short):
        before_the_edge = random.randint(count // 4, count // 2)
        if late:
            before_the_edge = 2 * count // 3 if index < long else random.randint(2, 4)
        end = min(blocks * profile.block - before_the_edge, profile.context - count)
        request = request_of(Turn(seed + index, end, count, profile.has_links and random.random() < 0.5), stream=True)
        if (place := index - long) >= 0:
            styled = style(request, random, profile)
            request = styled if suits(styled, profile) else request
            fields = replace(
                request.fields, priority=len(short) - place if by_priority else 0
            )  # the first is the victim
            request = replace(request, fields=fields, wait_seconds=head_start + step * place)
        sessions.append([request])
    if by_priority:  # urgent requests keep coming, and one takes the place of a victim
        sessions.append([Request(list(DICE), 2, Fields(stream=True, priority=-1), wait_seconds=0.1) for _ in range(10)])
    return Schedule(sessions, clients=len(sessions))


def outranked(profile: Profile, seed: int) -> Schedule:
    """Return a crowd whose first request is the least urgent. It has its place in a step when it is preempted."""
    (first,), *others = crowded(profile, seed, styles.plain).sessions
    first = replace(first, fields=replace(first.fields, priority=len(others)))
    later = [[replace(one, wait_seconds=one.wait_seconds + LAG_SECONDS / 2), *more] for one, *more in others]
    return Schedule([[first], *later], clients=len(later) + 1)


def churning(profile: Profile, seed: int) -> Schedule:
    """Return long requests that leave little room, and many of every style that soon need one more block of it.

    So they preempt each other, and a victim's blocks are often gone by the time that it resumes.
    """
    random = Random(seed)
    count = 1200 if profile.is_fast else 60 * (profile.drafts + 2)
    block = max(profile.block, 32)
    room = (8 + 2 * profile.drafts + 2 * profile.has_links) * block
    long = -(-profile.cache_tokens // (profile.context - count))
    end = min((profile.cache_tokens - room) // long, profile.context) - count
    sessions = [[Request([*random.choices(FILLERS, k=end), DICE[0]], count)] for _ in range(long)]
    for index, style in enumerate(random.sample(styles.CHURNING, len(styles.CHURNING))):
        end = random.randint(2, 3) * block - random.randint(2, 8)
        request = style(request_of(Turn(seed + index, end, 16, profile.has_links), stream=True), random, profile)
        sessions += [[request]] if suits(request, profile) else []
    return Schedule(sessions, clients=profile.at_once)


def flooding(profile: Profile, seed: int) -> Schedule:
    """Return requests that share the cache between them, and then grow by half. This is slow, and needs no timing."""
    end = min(profile.cache_tokens // (profile.at_once + 1), 2 * profile.context // 3)
    count = min(end // 2, MOST_FLOODING)
    requests = [request_of(Turn(seed + index, end, count)) for index in range(profile.at_once)]
    return Schedule([[request] for request in requests], clients=len(requests))


def brimming(profile: Profile, seed: int) -> Schedule:
    """Return long requests that leave a few blocks free, and a conversation that grows by one block at each turn.

    One turn just fits, and is preempted in the step that ends it. The next finds its past cached, and has to wait.
    """
    count = 256 if profile.is_fast else 60
    long = -(-profile.cache_tokens // (profile.context - count))
    spare = 3 + long * (count // profile.block)
    held = profile.cache_tokens // profile.block - spare
    ends = [min(((held + each) // long - 1) * profile.block + 1, profile.context - count) for each in range(long)]
    sessions = [[request_of(Turn(seed + index, end, count))] for index, end in enumerate(ends)]
    text = Random(seed).choices(FILLERS, k=(spare + 2) * profile.block)
    turns = [
        Request([*text[: blocks * profile.block - 2], DICE[0]], 8, Fields(stop_token_ids=[DICE[2]]))
        for blocks in range(1, spare + 3)
    ]
    sessions.append([replace(turns[0], wait_seconds=0.2), *(turn for turn in turns[1:] if suits(turn, profile))])
    return Schedule(sessions, clients=len(sessions))


def queueing(profile: Profile) -> Schedule:
    """Return requests that take every place, and some that wait, of which one leaves. They get one place in turn."""
    steps = 600 if profile.is_fast else 150
    count = min(steps * (profile.drafts + 1), profile.longest // 2, profile.cache_tokens // (2 * profile.at_once))
    requests = [
        Request(list(DICE), count, Fields(stream=True, n=profile.at_once - 1, temperature=1.0, top_k=1)),
        Request(list(DICE), count // 2, Fields(stream=True)),
    ]
    gap = 1.2 * LAG_SECONDS
    for place, priority in enumerate([-2, 0, -1, 0]):
        fields = Fields(stream=True, priority=priority if profile.policy == "priority" else 0)
        leaves = 2.5 * gap if place == 0 else None
        requests.append(Request(list(DICE), count // 4, fields, gap * (place + 1), hang_up_after_seconds=leaves))
    return Schedule([[request] for request in requests], clients=len(requests))
