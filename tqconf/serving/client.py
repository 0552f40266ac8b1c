"""The OpenAI API as vLLM and llama-server speak it. Each ignores the other's extra fields."""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from prometheus_client.parser import text_string_to_metric_families

from tqconf.outcomes import HarnessError
from tqconf.report.secrets import scrub_settings
from tqconf.serving.api import Counters, Facts, Prompt, Reply
from tqconf.serving.transport import Transport

CHAT = "/v1/chat/completions"
# Each counter's name in llama-server's replies, and among vLLM's metrics.
_COUNTERS = {
    "drafted": ("draft_n", "vllm:spec_decode_num_draft_tokens_total"),
    "accepted": ("draft_n_accepted", "vllm:spec_decode_num_accepted_tokens_total"),
    "cached": ("cache_n", "vllm:prefix_cache_hits_total"),
}


@dataclass
class Message:
    """A chat answer, whole or joined from a stream."""

    text: str = ""
    reasoning: str = ""
    calls: dict[int, list[str]] = field(default_factory=dict)  # each tool call's name and arguments
    finish: str | None = None

    def add(self, choice: dict[str, Any]) -> None:
        part = choice.get("delta") or choice.get("message") or {}
        self.text += part.get("content") or ""
        self.reasoning += part.get("reasoning") or part.get("reasoning_content") or ""
        self.finish = choice.get("finish_reason") or self.finish
        for position, call in enumerate(part.get("tool_calls") or []):
            joined, function = self.calls.setdefault(call.get("index", position), ["", ""]), call.get("function") or {}
            joined[0] += function.get("name") or ""
            joined[1] += function.get("arguments") or ""


@contextmanager
def _openai_format() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError) as error:
        raise HarnessError(f"the server's answer is not in the OpenAI format: {error!r}") from error


def _top_logprobs(logprobs: dict[str, Any]) -> list[dict[str, float]]:
    if "content" in logprobs:
        return [{top["token"]: top["logprob"] for top in step["top_logprobs"]} for step in logprobs["content"]]
    return [step or {} for step in logprobs.get("top_logprobs") or []]


class Client:
    def __init__(self, transport: Transport, *, chat_only: bool = False) -> None:
        """With `chat_only`, a prompt goes as a user's message."""
        self.transport, self.chat_only = transport, chat_only
        self._timings: Counter[str] = Counter()

    def healthy(self) -> bool:
        return not self.transport.broken and self.transport.probe("/health") is not None

    def _json(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        with suppress(ValueError):
            if (response := self.transport.probe(path, body)) and isinstance(found := response.json(), dict):
                return found
        return {}

    def _samples(self) -> list[Any]:
        with suppress(ValueError):
            if response := self.transport.probe("/metrics"):
                return [s for family in text_string_to_metric_families(response.text) for s in family.samples]
        return []

    @cached_property
    def facts(self) -> Facts:
        with _openai_format():
            model = self.transport.request("/v1/models")["data"][0]
            if context := model.get("max_model_len"):
                cache: dict[str, str] = next(
                    (s.labels for s in self._samples() if s.name == "vllm:cache_config_info"), {}
                )
                capacity = cache.get("kv_cache_size_tokens", "")
                tokens = int(capacity) if capacity.isdigit() else None
                return Facts(model["id"], context, cache.get("cache_dtype"), tokens, model.get("owned_by"))
            context = self._json("/props").get("default_generation_settings", {}).get("n_ctx")
            return Facts(model["id"], context, engine=model.get("owned_by"))

    @property
    def slots(self) -> int:
        """Of a llama-server: the requests that it serves at once."""
        return int(self._json("/props").get("total_slots", 1))

    def first_slot(self, action: Literal["save", "restore"]) -> dict[str, Any]:
        """Of a llama-server: to a file, or back from it."""
        answer: dict[str, Any] = self.transport.request(f"/slots/0?action={action}", {"filename": "tqconf.bin"})
        return answer

    def describe(self) -> dict[str, str]:
        if self.transport.broken:
            return {}
        version = self._json("/version").get("version") or self._json("/props").get("build_info")
        return scrub_settings({"model": self.facts.model} | ({"version": str(version)} if version else {}))

    def spell(self, token: int) -> str:
        found = self._json("/detokenize", {"model": self.facts.model, "tokens": [token]})
        return str(found.get("prompt") or found.get("content") or "")

    def counters(self) -> Counters:
        metrics: Counter[str] = Counter()
        for sample in self._samples():
            metrics[sample.name] += sample.value
        return Counters(**{name: self._timings[a] + round(metrics[b]) for name, (a, b) in _COUNTERS.items()})

    def _body(self, count: int, cached: bool) -> dict[str, Any]:
        """A server's own sampling defaults are overridden, since a penalty would punish copying."""
        greedy = {"temperature": 0, "seed": 0, "presence_penalty": 0, "frequency_penalty": 0}
        greedy |= {"repetition_penalty": 1, "repeat_penalty": 1}
        fresh = {} if cached else {"cache_salt": secrets.token_hex(8), "cache_prompt": False}
        return {"model": self.facts.model, "max_tokens": count, **greedy, **fresh}

    def generate(
        self,
        prompt: Prompt,
        count: int,
        *,
        logprobs: int = 0,
        cached: bool = False,
        on_first: Callable[[], None] | None = None,
        **fields: object,
    ) -> Reply:
        path, body = "/v1/completions", self._body(count, cached) | fields
        if self.chat_only:
            path, body["messages"] = CHAT, [{"role": "user", "content": prompt}]
            body["chat_template_kwargs"] = {"enable_thinking": False}
        else:
            body |= {"prompt": prompt, "ignore_eos": True}
        body |= {"stream_options": {"include_usage": True}} | ({"logprobs": logprobs} if logprobs else {})
        reply, timings, start = Reply(), dict[str, int](), time.perf_counter()
        with _openai_format():
            for event in self.transport.events(path, body):
                timings = event.get("timings") or timings
                for choice in event.get("choices") or []:
                    reply.logprobs += _top_logprobs(choice.get("logprobs") or {})
                    if text := choice["delta"].get("content") if self.chat_only else choice["text"]:
                        if not reply.text:
                            reply.first_seconds = time.perf_counter() - start
                            if on_first:
                                on_first()
                        reply.text, reply.count = reply.text + text, reply.count + 1
                        reply.decode_seconds = time.perf_counter() - start - reply.first_seconds
                reply.count = (event.get("usage") or {}).get("completion_tokens") or reply.count
        self._timings.update({name: timings.get(name, 0) for name, _ in _COUNTERS.values()})
        return reply

    def chat(self, question: str, count: int, *, stream: bool, **options: Any) -> Message:
        message = Message()
        body = self._body(count, cached=False) | {"messages": [{"role": "user", "content": question}], **options}
        with _openai_format():
            for event in self.transport.events(CHAT, body) if stream else [self.transport.request(CHAT, body)]:
                for choice in event.get("choices") or []:
                    message.add(choice)
        return message
