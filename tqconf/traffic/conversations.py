"""The shapes of conversations, as Hypothesis draws them."""

from collections.abc import Sequence
from random import Random

from hypothesis import given
from hypothesis import strategies as st

from tqconf.spec.properties import check_property
from tqconf.traffic.profile import Profile
from tqconf.traffic.prompts import MOST_TURNS, Turn

Conversation = list[tuple[Turn, ...]]  # the turns of each request's prompt


def answer_lengths(profile: Profile) -> list[int]:
    counts = [12, 24, 48, 150] if profile.is_fast else [10, 12, 16]
    return [count for count in counts if 8 * count < profile.longest] or [8]


def _ends(profile: Profile) -> list[int]:
    """Return the lengths near which prompts end: a few tokens, or an edge of a block or of a chunk."""
    blocks = [1, 1, 2, 3] if profile.block > 64 else [3, 4, 8, 16, 33]
    ends = [48, *(profile.block * number for number in blocks)]
    ends += [profile.chunk] if profile.scores_chunks else []
    ends += [profile.longest // 4 // profile.block * profile.block] if profile.is_fast else []
    return [end for end in ends if end <= profile.longest // 2] or [0]


@st.composite
def _conversations(draw: st.DrawFn, profile: Profile, seed: int) -> Conversation:
    """Draw a conversation that grows, repeats or branches. Its seeds are few, so others often begin as it does."""
    of_links = profile.has_links and draw(st.booleans())

    def turn(after: Sequence[Turn], *, asks: bool = True) -> Turn:
        count = draw(st.sampled_from(answer_lengths(profile)))
        edge = draw(st.sampled_from(_ends(profile)))
        start = sum(-(-one.end // profile.block) * profile.block for one in after[-1:])
        offset = draw(st.sampled_from([-count // 2, -count, -3, -2, -1, 0, 1, 2, 5]))  # decoding often crosses the edge
        recalls = bool(after) and draw(st.booleans())
        return Turn(seed + draw(st.integers(0, 3)), start + edge + offset, count, of_links, recalls, asks)

    system = Turn(
        seed, min(_ends(profile)[-1], profile.longest // 4) + 7, answer_lengths(profile)[0], of_links, asks=False
    )
    turns: tuple[Turn, ...] = (system,) if draw(st.booleans()) else ()
    conversation = [(*turns, turn(turns))]
    for move in draw(st.lists(st.sampled_from(["grow", "grow", "repeat", "branch"]), max_size=2)):
        turns = conversation[-1]
        if move == "branch" or (move == "grow" and len(turns) == MOST_TURNS):
            turns = turns[:-1]
        conversation.append(turns if move == "repeat" else (*turns, turn(turns)))
    return conversation


def draw_conversations(profile: Profile, seed: int, number: int) -> list[Conversation]:
    drawn: list[Conversation] = []

    @given(_conversations(profile, seed))
    def keep(conversation: Conversation) -> None:
        drawn.append(conversation)

    check_property(keep, examples=3 * number, seed=seed)
    return Random(seed).sample(drawn, len(drawn))  # the first are the simplest
