"""The kinds of schedule that a server has room for. Each is drawn from a seed, to the sizes of one server."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, cycle
from random import Random
from typing import Any

from tqconf.canaries.link_tasks import idle_task
from tqconf.canaries.tasks import short_task
from tqconf.canaries.vocabulary import DICE, FILLERS
from tqconf.traffic import styles
from tqconf.traffic.check_speedups import DRAFTED_ANSWER
from tqconf.traffic.conversations import answer_lengths, draw_conversations
from tqconf.traffic.profile import Profile
from tqconf.traffic.prompts import Turn, prompt_of
from tqconf.traffic.schedule import Fields, Request, Schedule
from tqconf.traffic.styles import Style

LONGEST_ALONE, LONGEST_ANSWER = 32768, 300
SCORED_AT_ONCE = 1024  # tokens of a prompt, by vLLM
FAST_REPEATS = 2  # times as many requests go to a fast server


def request_of(*turns: Turn, **fields: Any) -> Request:
    return Request(*prompt_of(turns), Fields(**fields))


def suits(request: Request, profile: Profile) -> bool:
    """Tell whether the server takes these fields, and has room for the request or has to refuse it."""
    has_room = len(request.context) + request.max_tokens <= profile.longest or len(request.context) >= profile.context
    return has_room and request.fields.given().keys() <= profile.fields


def mixed(profile: Profile, seed: int, chosen: Sequence[Style]) -> Schedule:
    """Return conversations among which each style comes once, or several times for a fast server."""
    random = Random(seed)
    waiting = list(chosen) * (FAST_REPEATS if profile.is_fast else 1)
    random.shuffle(waiting)
    sessions = []
    for conversation in cycle(draw_conversations(profile, seed, len(waiting))):
        session = []
        for turns in conversation[: len(waiting)]:
            request = request_of(*turns, stream=random.random() < 0.7)
            if len(request.prompt) + max(request.max_tokens, styles.MOST_THROWS) > profile.longest:
                request = request_of(Turn(seed, 0, answer_lengths(profile)[0]))
            styled = waiting.pop()(request, random, profile)
            if suits(styled, profile):
                session.append(replace(styled, wait_seconds=random.choice([0, 0, 0, 0.02, 0.1])))
        sessions += [session] if session else []
        if not waiting:
            break
    return Schedule(sessions, clients=profile.at_once + 2)  # so that some have to wait


def reusing(profile: Profile, seed: int) -> Schedule:
    """Return prompts that go one by one, since only then do the server's counters say what each of them has reused."""
    end = min(max(4 * profile.block, 200) + Random(seed).randrange(16), profile.longest // 2)
    first = Turn(seed, end, 8, profile.has_links)
    second = replace(first, end=end + 40, recalls=True)
    session = [request_of(first), request_of(first, stream=True), request_of(first, second)]
    session += [request_of(first, cache_salt=salt) for salt in "ab"]
    system = replace(first, seed=seed + 1, asks=False)
    session += [request_of(system, replace(second, seed=seed + own, end=end + 3 * profile.block)) for own in range(3)]
    more = replace(system, seed=seed + 2, end=2 * end)  # such as a document, after that system prompt
    question = replace(second, end=2 * end + 2 * profile.block)
    session += [request_of(system, more, replace(question, seed=seed + own)) for own in range(3)]
    if not profile.has_links and profile.hit_block:  # an answer that fills blocks of its own, and the turn after it
        long_answer = Turn(seed + 2, 0, min(2 * profile.block + 32, LONGEST_ANSWER))
        session += [request_of(long_answer), request_of(long_answer, Turn(seed, 0, 8))]
    return Schedule([[request for request in session if suits(request, profile)]])


def long_prompts(profile: Profile, seed: int) -> Schedule:
    """Return a short prompt and the longest, one by one. Then evict one and part of the other, and repeat them."""
    count = min(DRAFTED_ANSWER, profile.longest // 4)
    longest = min(profile.longest, LONGEST_ALONE)
    short = request_of(Turn(seed, 2 * profile.block + 20, count))
    long = request_of(Turn(seed + 1, longest - count, count))  # with its answer, it may fill the context exactly
    session = [short, long]
    if profile.can_run_short:
        rest = profile.cache_tokens - 2 * longest // 3
        others = -(-rest // longest)
        session += [request_of(Turn(seed + 2 + index, rest // others - 8, 8)) for index in range(others)]
        session += [replace(long, max_tokens=8), replace(short, max_tokens=8)]
    for scored in (profile.chunk + 1, profile.chunk + 100) if profile.scores_chunks else (SCORED_AT_ONCE + 100,):
        session.append(styles.scored_prompt(request_of(Turn(seed, scored, 8)), Random(seed), profile))
    return Schedule([[request for request in session if suits(request, profile)]])


def drafting(profile: Profile, seed: int) -> Schedule:
    """Return plain requests of unlike lengths that decode side by side, so that all their drafts are known."""
    count = min(100 if profile.is_fast else 24, profile.longest // 4)
    ends = Random(seed).sample(range(count, min(profile.longest // 2, 600)), 4)
    return Schedule([[request_of(Turn(seed + index, end, count))] for index, end in enumerate(ends)], clients=4)


def near_misses(profile: Profile, seed: int) -> Schedule:
    """Return a prompt, and others that differ from it in one token at a block's edge. None may reuse that block."""
    block = max(profile.block, 32)
    text = [*Random(seed).choices(FILLERS[:-1], k=4 * block), DICE[0]]
    others = [[*text[:place], FILLERS[-1], *text[place + 1 :]] for place in (2 * block - 1, block)]
    return Schedule([[request for prompt in (text, *others) if suits(request := Request(prompt, 1), profile)]])


def seeded(profile: Profile, seed: int) -> Schedule:
    """Return requests with a seed, one by one. They come again when others have been in each of the server's rows."""
    first = [Request(list(DICE), 16, Fields(temperature=1.0, seed=own)) for own in (seed, 0)]
    others = Request(list(DICE), 2, Fields(temperature=1.0, n=profile.at_once))
    return Schedule([[request for request in [*first, others, *map(replace, first)] if suits(request, profile)]])


def sampling(profile: Profile, seed: int) -> Schedule:
    """Return enough throws with each of a few settings to show their odds."""
    random = Random(seed)
    settings = [
        *[Fields(temperature=1.0, seed=own) for own in (seed, seed + 100, None)],
        Fields(temperature=1.0, seed=0, n=min(2, profile.at_once)),
        *[Fields(temperature=0.3)] * 2,
        *[Fields(temperature=1.0, top_k=2)] * 2,
        *[Fields(temperature=2.0, top_p=0.3, top_k=profile.top_k_beside_top_p)] * 2,
        *[Fields(temperature=2.0, min_p=0.55)] * 2,
        *[Fields(temperature=2.0, logit_bias={DICE[3]: 9})] * 2,  # drafts are rejected, so these are drawn again
        Fields(temperature=0.5, top_k=3, top_p=0.65),
        Fields(),
    ]
    count = min(100, profile.longest // 2)
    requests = [Request(list(DICE), count, fields) for fields in random.sample(settings, len(settings))]
    return Schedule([[request] for request in requests if suits(request, profile)], clients=profile.at_once)


def edges(profile: Profile, seed: int) -> Schedule:
    """Return prompts that end at the edge of a block or a chunk, or one token from it. Each goes alone, and twice."""
    sizes = [2 * max(profile.block, 16), *([profile.chunk] if profile.scores_chunks else [])]
    ends = [edge + offset for edge in sizes for offset in (-1, 0, 1)]
    requests = [request_of(Turn(seed + place, end, 4)) for place, end in enumerate(ends)]
    return Schedule([[replace(request) for request in requests for _ in range(2) if suits(request, profile)]])


def bursts(profile: Profile, seed: int) -> Schedule:
    """Return long and short prompts that join in one step, in either order. The long ones are mostly cached by then."""
    first, second = (Turn(seed + own, min(2100 + 500 * own, profile.longest // 3), 4) for own in range(2))
    short = prompt_of([Turn(seed + 2, 0, 4)])[0]
    session = [request_of(first), request_of(second)]
    for own, past in enumerate([first, second, first]):
        long = prompt_of([past, Turn(seed + own, past.end + 40, 4)])[0]
        leading, following = (short, long) if own == 2 else (long, short)
        session.append(Request(leading, 4, Fields(more_prompts=[following])))
    busy = Request(list(DICE), min(100 * (profile.drafts + 1), profile.longest // 3))  # so that both wait for a step
    return Schedule([[busy], [request for request in session if suits(request, profile)]], clients=2)


def taking_over(profile: Profile, seed: int) -> Schedule:
    """Return many short requests that change their logits. Each gets a row that another has just left."""
    random = Random(seed)
    chosen = random.sample(styles.CHANGING_LOGITS * 2, 2 * len(styles.CHANGING_LOGITS))
    plain = (Request(list(FILLERS[:8]), 10, Fields(stream=random.random() < 0.5)) for _ in chosen)
    requests = [style(request, random, profile) for style, request in zip(chosen, plain, strict=True)]
    return Schedule([[request] for request in requests if suits(request, profile)], clients=profile.at_once - 2)


def alone(profile: Profile, seed: int) -> Schedule:
    """Return requests with one setting each, one by one. A sampler skips the steps that nobody in a batch asks for."""
    random = Random(seed)
    requests = [style(Request(list(FILLERS[:8]), 8), random, profile) for style in styles.ONE_SETTING]
    return Schedule([[request for request in requests if suits(request, profile)]])


def short_prompts(profile: Profile, seed: int) -> Schedule:
    """Return prompts as short as a step, which join a request that is decoding."""
    running = request_of(Turn(seed, 0, min(300 if profile.is_fast else 40, profile.longest // 3)), stream=True)
    lengths = [1, 1, 1, *range(2, min(profile.drafts, 4) + 3)]
    tasks = [idle_task(length) if profile.has_links else short_task(length, seed) for length in lengths]
    joining = [Request(task.prompt, 4) for task in tasks]
    scored = styles.scored_prompt(request_of(Turn(seed, 70 if profile.block <= 64 else 24, 8)), Random(seed), profile)
    joining += [scored, replace(scored)] if suits(scored, profile) else []  # the second finds the first cached
    return Schedule([[running], [replace(joining[0], wait_seconds=0.05), *joining[1:]]], clients=2)


def sharing(profile: Profile, seed: int) -> Schedule:
    """Return requests that bring one new prefix at once, so that one may find what another has yet to write."""
    random = Random(seed)
    sessions = []
    for blocks in (1, 2):
        end = min(blocks * max(profile.block, 64) + random.randint(40, 60), profile.longest // 2)
        turn = Turn(seed + blocks, end + profile.block // 2, 8, profile.has_links)
        sessions.append([styles.siblings(request_of(turn), random, profile)])
    system = replace(turn, seed=seed, asks=False)
    sessions += [
        [request_of(system, replace(turn, seed=seed + own, end=turn.end + 30, recalls=True))] for own in range(3)
    ]
    return Schedule([session for session in sessions if suits(session[0], profile)], clients=len(sessions))


def seeds(seed: int) -> Iterator[int]:
    """Yield a seed for each schedule of a run. They lie far apart, since a schedule also uses the next few."""
    return (Random(f"{seed} {number}").randrange(2**31) for number in count())
