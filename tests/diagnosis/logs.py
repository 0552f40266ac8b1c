"""Real logs of servers that are up, for a test to add its own ending to."""

from tests.diagnosis.test_diagnose import HEALTHY, LOGS, of
from tqconf.cli import diagnose as command

LLAMA = (LOGS / "llama-healthy.log").read_text()
LLAMA_REFUSALS = (LOGS / "llama-healthy-refusals.log").read_text()
LLAMA_NO_LEVELS = (LOGS / "llama-healthy-no-levels.log").read_text(errors="replace")
RUST_FRONTEND = (LOGS / "provoked" / "rust-frontend-engine-killed.log").read_text()


def before(text, phrase):
    """Return the lines before the first that holds this phrase."""
    return text[: text.rindex("\n", 0, text.index(phrase)) + 1]


RUNNING = {
    "vllm": before(HEALTHY, "shutdown triggered"),
    "vllm-rust": before(RUST_FRONTEND, "engine disconnected"),
    "llama": before(LLAMA, "cleaning up before exit"),
    "llama-no-levels": before(LLAMA_NO_LEVELS, "cleaning up before exit"),
}


def shown(text):
    return "\n\n".join(command._paragraphs(of(text)))
