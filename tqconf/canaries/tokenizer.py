"""A canary's tokenizer: byte-level BPE, as Qwen has it. transformers gives the hybrid Qwen's, whatever files say."""

from functools import cache

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tqconf.canaries import CANARIES, Canary, pieces
from tqconf.canaries.vocabulary import END_OF_TEXT, spellings, text_of

CONTROL = (text_of(END_OF_TEXT), pieces.TURN_START, pieces.TURN_END)  # a server leaves these out of an answer's text


def _letters_of_bytes() -> dict[int, str]:
    """Return the letter by which a byte-level vocabulary writes each byte. A visible one stands for itself."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in visible]
    return {byte: chr(byte) for byte in visible} | {byte: chr(256 + place) for place, byte in enumerate(others)}


def is_added(entry: str) -> bool:
    """Tell whether an entry of the vocabulary is looked for as a whole, before the rest of a text is merged."""
    return len(entry) > 1 and entry.isascii()


def entries(canary: Canary) -> list[str]:
    """Return the vocabulary as a tokenizer's file has it."""
    letters = _letters_of_bytes()
    return [
        text.decode("latin-1").translate(letters) if len(text) == 1 or text.startswith(b" ") else text.decode()
        for text in spellings(canary)
    ]


def merges(vocabulary: list[str]) -> list[tuple[str, str]]:
    """Return the merges. Each word is a shorter one, or the space, and one more letter."""
    return [(entry[:-1], entry[-1]) for entry in vocabulary if len(entry) > 1 and not is_added(entry)]


def tokenizer_of(canary: Canary) -> Tokenizer:
    vocabulary = entries(canary)
    tokenizer = Tokenizer(models.BPE({entry: token for token, entry in enumerate(vocabulary)}, merges(vocabulary)))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    added = filter(is_added, vocabulary)
    tokenizer.add_tokens([AddedToken(entry, special=entry in CONTROL, normalized=False) for entry in added])
    return tokenizer


@cache
def _shared_tokenizer() -> Tokenizer:
    return tokenizer_of(CANARIES["dense"])


def encode(text: str) -> list[int]:
    """Return the tokens of a text that has no links. They are the same for every canary."""
    return list(_shared_tokenizer().encode(text).ids)
