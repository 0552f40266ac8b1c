"""Quote a log without its secrets. It may name a key long before or after the line that repeats it."""

import re
from dataclasses import replace

from tqconf.diagnosis.reading import Piece
from tqconf.diagnosis.timeline import FirstError
from tqconf.text.redaction import hide, redact, secrets_in

SHOWN_CHARACTERS = 600
SHORTEST_SECRET = 4
# Only lines that have one of these, in lower case, are searched for secrets. These are far quicker to find.
_STEMS = rb"key|token(?![si])|secret|pass|_pw|_pat\b|cred|auth|bearer|cookie|hook|sig(?:nature)?=|://[^/\s]{1,200}@"
_MAY_NAME_A_SECRET = re.compile(_STEMS + rb"|curl|login|redis-cli|mysql|--user|-u ")
_SETS_A_VARIABLE = re.compile(rb"=(?<=[A-Z]{2}=)")
_THREE_LINES = re.compile(rb"(?:\n[^\n]*){1,3}")  # a value may follow on the next lines


class Quoter:
    def __init__(self) -> None:
        self._secrets: set[str] = set()

    def read(self, piece: Piece) -> None:
        text = piece.text
        starts = set()
        for pattern, searched in ((_MAY_NAME_A_SECRET, text.lower()), (_SETS_A_VARIABLE, text)):
            at = 0
            while at >= 0 and (found := pattern.search(searched, at)):
                starts.add(text.rfind(b"\n", 0, found.start()))
                at = text.find(b"\n", found.end())
        for lines in {found[0] for start in starts if (found := _THREE_LINES.match(text, start))}:
            secrets = secrets_in(lines.decode(errors="replace"))
            self._secrets.update(secret for secret in secrets if len(secret) >= SHORTEST_SECRET)

    def _lines(self, texts: list[str]) -> list[str]:
        """Secrets go first, since half of one would no longer be recognised."""
        return [text[:SHOWN_CHARACTERS] for text in redact(hide("\n".join(texts), self._secrets)).split("\n")]

    def line(self, text: str) -> str:
        return self._lines([text])[0]

    def error(self, error: FirstError | None) -> FirstError | None:
        if error is None:
            return None
        texts, count = self._lines([*error.lines, *error.after]), len(error.lines)
        return replace(error, lines=texts[:count], after=texts[count:])
