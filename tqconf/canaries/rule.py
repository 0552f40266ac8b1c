"""What a canary says next, in plain Python, for any text at all."""

from collections.abc import Iterable

from tqconf.canaries import links
from tqconf.canaries.vocabulary import MUTE, PIECES, WORDS

_SEVERAL = -1  # different tokens have followed a word
_COPIED = range(PIECES.start, WORDS.stop)


class Rule:
    """Read tokens one by one, and tell the one right token after them.

    For example, after `a b c a` the answer is `b`. After `a b a c a` no answer is right or wrong.
    """

    def __init__(self, tokens: Iterable[int] = ()) -> None:
        self._links = links.LinkRule()
        self._after_word: dict[int, int] = {}
        self.last = MUTE
        for token in tokens:
            self.read(token)

    def read(self, token: int) -> None:
        if self.last in _COPIED and token != MUTE and self._after_word.setdefault(self.last, token) != token:
            self._after_word[self.last] = _SEVERAL
        self._links.read(token)
        self.last = token

    def answer(self) -> int | None:
        """Return the next token, or None if the text does not settle it. After a die, see dice.py."""
        if links.is_link_or_echo(self.last):
            return self._links.next_token()
        if len(self._links.tokens) == 1 and self.last in WORDS:  # there is nothing else to attend to
            return self.last
        following = self._after_word.get(self.last, _SEVERAL)
        return None if following == _SEVERAL else following


def continuation(prompt: Iterable[int], count: int) -> list[int]:
    """Return the next `count` tokens, or as many of them as the prompt settles."""
    rule = Rule(prompt)
    answer: list[int] = []
    while len(answer) < count and (token := rule.answer()) is not None:
        answer.append(token)
        rule.read(token)
    return answer
