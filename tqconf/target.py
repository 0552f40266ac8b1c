"""What a run tests and where: settled once from the options, before torch is imported."""

import re
from dataclasses import dataclass
from importlib.util import find_spec

import pytest

from tqconf.cards import GIB, Card, visible_cards
from tqconf.outcomes import HarnessError

DEFAULT_ARCH = 120
BYTES_PER_PROCESS = 2 * GIB  # a CUDA context and the largest ordinary case


@dataclass(frozen=True)
class Target:
    subject: str  # "reference", "vllm", "module:Class", "ggml:DIR", or "server" for a build that only requests reach
    arch: int
    card: Card | None  # None: emulate `arch` on the CPU, if the subject can be emulated

    @property
    def device(self) -> str:
        """Of the suite's tensors. ggml copies them to its own."""
        return "cuda:0" if self.card and not is_ggml(self.subject) else "cpu"


def is_ggml(subject: str) -> bool:
    return subject.startswith("ggml:")


def can_be_emulated(subject: str) -> bool:
    return subject != "server" and not is_ggml(subject)


def choose_subject(option: str, arch: int | None) -> str:
    """A gate that names an architecture must not go green on the reference because vLLM is absent."""
    if option == "auto":
        return "vllm" if arch or find_spec("vllm") else "reference"
    if option not in ("reference", "vllm") and not re.fullmatch(r"ggml:.+|[\w.]+:[A-Za-z_]\w*", option):
        raise pytest.UsageError(f"--tq-subject={option}: choose auto, reference, vllm, ggml:DIR or module:Class")
    return option


def choose_cards(option: str, arch: int | None) -> list[Card]:
    """All that are like the first that fits, so that one verdict is about one kind of card."""
    if option == "cpu":
        return []
    numbered = re.fullmatch(r"cuda(?::(\d+))?", option)
    if not numbered and option != "auto":
        raise pytest.UsageError(f"--tq-device={option}: choose auto, cpu or cuda:N")
    cards = visible_cards()
    found = ", ".join(f"cuda:{i} {card.name} (sm_{card.arch})" for i, card in enumerate(cards)) or "no GPU"
    if numbered:
        cards = cards[int(numbered[1] or 0) :][:1]
        if not cards:
            raise HarnessError(f"there is no {option}: nvidia-smi shows {found}")
    fitting = [card for card in cards if arch in (None, card.arch)]
    if arch and not fitting:
        raise HarnessError(
            f"-m sm{arch} needs an sm_{arch} GPU{f' at {option}' if numbered else ''}, and nvidia-smi shows {found}.\n"
            f"To run what can be emulated: tqconf run -m sm{arch} --tq-device=cpu"
        )
    return [card for card in fitting if card.name == fitting[0].name]


def check_ready(target: Target, cards: list[Card], processes: int) -> list[Card]:
    """Stop at once for what would make every case an error. Returns the cards that have room."""
    if target.subject == "vllm" and not find_spec("vllm"):
        raise HarnessError(
            "vLLM is not installed in this environment.\n"
            "Install the suite beside vLLM, or test the built-in kernels with --tq-subject=reference"
        )
    cards = sorted(cards, key=lambda card: -card.free_bytes)
    for count in range(min(len(cards), processes), 1, -1):
        if cards[count - 1].free_bytes >= -(-processes // count) * BYTES_PER_PROCESS:
            return cards[:count]
    if cards:
        cards[0].require_free(processes * BYTES_PER_PROCESS)
    return cards[:1]
