"""Tell which values of variables are known to hold no secret. A list of secret names would always miss one."""

import re
from collections.abc import Container

# Switches, and the words of the enumerations of vLLM, CUDA, NCCL, torch, OpenMP and llama.cpp.
_WORDS = """
true false on off yes no y n none null auto default all enable enabled disable disabled always never only force
trace debug detail info warn warning error critical verbose version abort release strict relax skip stdout ext sys
low medium high highest ieee half float bfloat int bf fp tf nvfp mxfp f q iq tq tbq turbo turboquant k v nl nc bit tcq
spawn fork forkserver mp ray uni local cpu gpu cuda rocm hip xpu tpu vulkan metal native dummy binary
flash attn flashinfer flashmla triton cutlass cutedsl marlin machete trtllm cudnn cublas deep gemm torch sdpa flex
attention xformers mla sparse tree aiter fa naive allgather reducescatter deepep pplx latency throughput
mnnvl nccl gloo mpi nixl unpacked copy direct
full piecewise and decode prefill eager lazy nhd hnd lbnhc lbhnc lhbnc blhnc blnhc bhlnc sd ds layer row tensor
expandable segments max split size mb garbage collection threshold backend cudamallocasync roundup power divisions
pinned use host register num threads pci bus id fastest first ptx compute utility graphics video display compat void
ring ll simple nvls collnet loc nvl pix pxb phb init coll net graph env tuning alloc socket ib eth lo mlx bond docker
close spread master cores sockets active passive static dynamic guided nobind mtp ngram eagle dflash draft
vllm tqconf llama server serve run python production image
"""
_KNOWN = frozenset(_WORDS.split())
_PIECE = re.compile(r"[^\W_]+")
_KNOWN_FORM = re.compile(r"\d{1,3}(?:[a-fkmgs]|[kmg]i?b|bit)?|e\dm\d|k\dv\d|w\d{1,2}a\d{1,2}|p2p")
_NUMBERED_WORD = re.compile(r"([a-z]+)\d{0,3}")
_SEPARATORS = frozenset(" _.,;:=+-^/")
_LONGEST = 200

_PATH = r"(?:~|\.{1,2})?/(?:[A-Za-z.][a-z\d_.-]*(?:/[\w.@+/-]*)?)?"
_FILE_OR_MODEL = r"[\w-]+\.(?:ya?ml|json|toml|jinja2?|gguf|sh|py|log|txt|env)|[\w.-]+/[\w./-]+(?::[\w.-]+)?"
_HOST = r"localhost|\d{1,3}(?:\.\d{1,3}){3}"
# A value of the second form is harmless if a word of its variable's name is among the first.
_BY_NAME = {
    "SIZE|BYTES|[KMG]B|LEN|LENGTH|TOKENS|BUDGET|LIMIT|MAX|MIN|NUM|COUNT|THRESHOLD|TIMEOUT|INTERVAL|PORT|SEED|CTX|U?BATCH"
    "|BLOCKS?|CHUNK|FRAC|RATIO|BUFFSIZE": r"-?\d{1,15}(?:\.\d{1,9})?(?:[kKmMgG]i?[bB]?)?",
    r"\w*PATH|\w*DIR|HOME|ROOT|FOLDER|FILE|CACHE|PRELOAD|MODELS?": rf"{_PATH}(?::(?:{_PATH})?)*",
    "MODEL|IMAGE|REPO|CONFIG|FILE": _FILE_OR_MODEL,
    "VERSION|TAG": r"v?\d{1,4}(?:\.\d{1,4}){1,3}(?:[.+-]?(?:dev|rc|post|cu|cuda)?\d{1,4}){0,3}",
    "COMMIT|SHA|REVISION|REV|REF": r"[\da-f]{7,40}",
    "DEVICES": r"(?:(?:GPU|MIG)-[\da-f-]{1,36},?)+",
    "HOST|IP|ADDR": _HOST,
}
_ORDINARY = re.compile(
    rf"[A-Za-z][a-z]{{,13}}|\d{{,7}}|v?\d+(?:\.\d+)+|{_PATH}|{_FILE_OR_MODEL}|\w+://[a-z\d.-]+(?::\d+)?(?:/v1)?/?"
)
_RANDOM = re.compile(r"(?=.*[A-Z])(?=.*[a-z])(?=.*(?:\d|[A-Z]{4}[a-z]{3})).{8,}|(?=.*[A-Za-z])(?=.*\d).{16,}")


def pieces(value: str) -> list[str]:
    """Split a value into its words and numbers, in lower case."""
    return _PIECE.findall(value.lower())


def _is_known(piece: str) -> bool:
    word = _NUMBERED_WORD.fullmatch(piece)
    is_round = piece.isdecimal() and len(piece) < 13 and (int(piece) % 256 == 0 or int(piece) % 1000 == 0)
    return is_round or bool(_KNOWN_FORM.fullmatch(piece) or (word and word[1] in _KNOWN))


def is_made_of(value: str, words: Container[str]) -> bool:
    """Tell whether a value has only switches, small numbers, known words and these words."""
    return all(piece in words or _is_known(piece) for piece in pieces(value))


def is_harmless(name: str, value: str) -> bool:
    """Tell whether a variable's value is known to be no secret: by its words, or by its name and its form."""
    if len(value) <= _LONGEST and is_made_of(value, ()) and _SEPARATORS.issuperset(_PIECE.sub("", value)):
        return True
    words = name.split("_")
    return len(value) <= 10 * _LONGEST and any(
        any(re.fullmatch(names, word) for word in words) and re.fullmatch(form, value)
        for names, form in _BY_NAME.items()
    )


def is_ordinary(value: str) -> bool:
    """Tell whether a value is a word, a number, a path or the like, which any message may hold for its own reasons."""
    return len(value) <= _LONGEST and _ORDINARY.fullmatch(value) is not None


def random_parts(value: str) -> list[str]:
    """Return the runs of letters and digits that look generated, such as the last part of a webhook's address."""
    return [run for run in _PIECE.findall(value) if _RANDOM.fullmatch(run[:_LONGEST])]
