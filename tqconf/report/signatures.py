"""A failure's signature tells it from other failures with the same symptom, such as one crash from another.

It holds the subject's own words and names such as `SIGSEGV`, never a sentence of the suite, which may be reworded.
"""

import re

from tqconf.text.redaction import redact

LONGEST = 120
AND_SO_ON = "..."  # at the end of a signature, this stands for any further text

_BARE_EXCEPTION = re.compile(r"^(\w+): +\(at \S+ (in \S+)\)")  # as from an `assert` without a message
_PLACE = re.compile(r" \((?:at|log:) ")
_FOLDERS = re.compile(r"(?<![\w.:/])/(?:[^\s/'\"]+/)+")
_NUMBER = re.compile(r"0x[\da-f]+|\b(?=[a-f]*\d)[\da-f]{8,}\b|\d+(\.\d+)?")


def signature_of(error: str) -> str:
    """Return the start of an error without what varies between runs and builds: numbers, folders and line numbers.

    For example, `KeyError: 3 (at a.py:1 in f)` gives `KeyError: N`.
    """
    text = _PLACE.split(_BARE_EXCEPTION.sub(r"\1: \2", redact(error)))[0]
    text = _NUMBER.sub("N", _FOLDERS.sub("", " ".join(text.split())))
    return redact(text[:LONGEST].strip())


def signatures_match(one: str, other: str) -> bool:
    def covers(pattern: str, text: str) -> bool:
        return text.startswith(pattern.removesuffix(AND_SO_ON)) if pattern.endswith(AND_SO_ON) else text == pattern

    return covers(one.lower(), other.lower()) or covers(other.lower(), one.lower())
