"""Files as editors and shells save them. Short ones with a few symbols are what a detector gets wrong."""

import gzip
import io
import random
from pathlib import Path

import pytest

from tqconf.diagnosis import diagnose
from tqconf.text.bad_input import BadInput
from tqconf.text.user_files import decoded

FILES = ["a: b", "A=1\n", "schema = 1\n", "vllm serve x \\\n  --kv-cache-dtype turboquant_4bit_nc\n" * 200]
WESTERN = [
    "",
    "# café\n",
    "M=/srv/Müller/modèle\n",
    "# © €5\n",
    "# 50 °C ± 2\n",
    "# “fine”…\n",
    "# coding: latin-1 é\n",
]
OTHERS = ["# →\n", "# 🚀 go ✅\n", "# ───────\n", "# 模型路径\n" * 9, "# příliš\n", "\x1b[1mé\x1b[0m\n"]
ERROR = 'Traceback (most recent call last):\n  File "a.py", line 1, in f\nValueError: größer\n'


def misread(lines, encoding):
    texts = [text for line in lines for file in FILES for text in (line + file, file + line)]
    return [text[:40] for text in texts if decoded(text.encode(encoding), Path("file")) != text]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_is_read_exactly(encoding):
    assert misread(WESTERN + OTHERS, encoding) == []


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
def test_encoding_without_a_mark_is_found(encoding):
    assert misread(WESTERN, encoding) == []


@pytest.mark.parametrize(("encoding", "comment"), [("cp1251", "модель"), ("cp1250", "příliš"), ("gbk", "模型路径")])
def test_comment_in_another_code_page_changes_no_setting(encoding, comment):
    text = decoded(f"# {comment}\n{FILES[-1]}".encode(encoding), Path("file"))

    assert text.partition("\n")[2] == FILES[-1]


def test_binary_file_is_refused():
    junk = [random.Random(seed).randbytes(size) for seed in range(20) for size in (200, 1001, 5000)]

    for data in [*junk, gzip.compress(FILES[-1].encode(), mtime=0), b"GGUF\3" + bytes(200) + b"\x99\xff"]:
        with pytest.raises(BadInput, match="is not a text file"):
            decoded(data, Path("file"))


@pytest.mark.parametrize(
    "start",
    [b"", b"x" + "█".encode() * 999, "█".encode()[1:] + b" 50%", b"caf\xe9", bytes(4096), bytes(100)],
    ids=["plain", "progress bar", "cut character", "stray byte", "rotated", "rotated early"],
)
def test_log_is_utf8_whatever_it_starts_with(start):
    found = diagnose(io.BytesIO(start + b"\n" + ERROR.encode()))

    assert found.failure.lines[-1] == "ValueError: größer"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_log_in_utf16_may_start_with_colours(encoding):
    text = "\x1b[1;36m(APIServer pid=1)\x1b[0;0m INFO\n" * 20 + ERROR

    assert diagnose(io.BytesIO(text.encode(encoding))).failure.lines[-1] == "ValueError: größer"
