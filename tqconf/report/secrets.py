"""Keep credentials out of text that came from a subject or its log."""

import os
import re

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD|PASSWD|CREDENTIALS?)$|SECRET|PASSWORD", re.IGNORECASE)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s@]+(?=@)")
_CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]")
SHORTEST_SECRET = 8  # shorter values are switches and sizes, which would blank out numbers in a message


def scrub(text: str) -> str:
    """Also drops terminal control codes, so that the text stays text."""
    text = _CONTROL.sub("", text)
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= SHORTEST_SECRET:
            text = text.replace(value, "***")
    return _URL_LOGIN.sub("***", text)
