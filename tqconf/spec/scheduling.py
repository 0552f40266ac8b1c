"""What the scheduling cases ask of an engine: take requests to their end, with a stand-in for the model."""

from dataclasses import dataclass

PATIENCE = 1000  # steps without a token. A prompt of 262,144 tokens takes 128, in chunks of 2,048.


@dataclass(frozen=True)
class DryRequest:
    prompt_tokens: int | None  # None: as many as the engine's context limit leaves beside the answer
    answer_tokens: int
    text: int = 0  # requests with the same text share their prefix

    def prompt_length(self, context_limit: int) -> int:
        return self.prompt_tokens or context_limit - self.answer_tokens


@dataclass(frozen=True)
class DryRun:
    context_limit: int
    answered_tokens: list[int]  # of each request, once all have ended or PATIENCE has run out
    preemptions: int
    rejected_drafts: int
