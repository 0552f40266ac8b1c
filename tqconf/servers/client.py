"""The OpenAI API, with what each engine adds to it."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tqconf.canaries.vocabulary import text_of
from tqconf.outcomes.errors import HarnessError, Inconclusive
from tqconf.servers.api import Counters, Prompt, Reply, ServerInfo
from tqconf.servers.engines.base import ServingEngine
from tqconf.servers.transport import Transport

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
MOST_EVENTS_PER_TOKEN = 8  # a parser of tool calls may send one token in several parts
CHARACTERS_PER_TOKEN = 3  # few, so that a text's length is overestimated


@dataclass
class Message:
    """A chat answer, whole or joined from a stream."""

    text: str = ""
    reasoning: str = ""
    calls: dict[int, list[str]] = field(default_factory=dict)  # each tool call's name and arguments
    finish: str | None = None
    role: str | None = None
    call_ids: dict[int, set[str]] = field(default_factory=dict)  # all that each call was given
    typed_calls: set[int] = field(default_factory=set)  # those that were said to be of a function

    def add(self, choice: dict[str, Any]) -> None:
        part = choice.get("delta") or choice.get("message") or {}
        self.role = self.role or part.get("role")
        self.text += part.get("content") or ""
        self.reasoning += part.get("reasoning") or part.get("reasoning_content") or ""
        self.finish = choice.get("finish_reason") or self.finish
        for position, call in enumerate(part.get("tool_calls") or []):
            index = call.get("index", position)
            self.call_ids.setdefault(index, set()).update(filter(None, [call.get("id")]))
            self.typed_calls.update([index] if call.get("type") == "function" else [])
            joined = self.calls.setdefault(index, ["", ""])
            function = call.get("function") or {}
            joined[0] += function.get("name") or ""
            joined[1] += function.get("arguments") or ""


@contextmanager
def openai_format() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError) as error:
        raise HarnessError(f"the server's answer is not in the OpenAI format: {error!r}") from error


def _top_logprobs(logprobs: dict[str, Any]) -> list[dict[str, float]]:
    if "content" in logprobs:
        return [{top["token"]: top["logprob"] for top in step["top_logprobs"]} for step in logprobs["content"]]
    return [step or {} for step in logprobs.get("top_logprobs") or []]


def _prompt_tokens(prompt: Prompt) -> int:
    """Return the number of token ids, or an estimate of a text's tokens."""
    return len(prompt) // CHARACTERS_PER_TOKEN if isinstance(prompt, str) else len(prompt)


def _has_tokens(event: dict[str, Any]) -> bool:
    choices = event.get("choices") or []
    parts = [part for choice in choices for name, part in (choice.get("delta") or {}).items() if name != "role"]
    return any(parts) or any(choice.get("text") for choice in choices)


class Client:
    def __init__(self, transport: Transport, engines: Sequence[ServingEngine], *, chat_only: bool = False) -> None:
        """Talk to a server that is one of these engines. Each ignores the others' fields and lacks their endpoints.

        With `chat_only`, a prompt goes as a user's message, and a canary's tokens go as their text.
        """
        self.transport = transport
        transport.health_paths = {engine.health_path for engine in engines}
        self._engines = engines
        self._chat_only = chat_only
        self.known_info: ServerInfo | None = None
        self._counted_in_replies: list[Counters] = []

    def healthy(self) -> bool:
        return not self.transport.broken and any(map(self.transport.optional, self.transport.health_paths))

    def has_survived(self) -> bool:
        """Tell whether a server that has answered with an error is healthy all the same. If so, it is used further."""
        self.transport.broken = not any(map(self.transport.optional, self.transport.health_paths))
        return not self.transport.broken

    def assert_alive(self) -> None:
        """Fail if the server has died since its last answer. One that has failed a case already is passed over."""
        if not self.transport.broken:
            self.transport.assert_alive()

    def model_entry(self) -> dict[str, Any]:
        with openai_format():
            return dict(self.transport.request("/v1/models")["data"][0])

    def info(self) -> ServerInfo:
        if self.known_info is None:
            model = self.model_entry()
            with openai_format():
                answers = (engine.read_info(self.transport, model) for engine in self._engines)
                self.known_info = next(filter(None, answers), ServerInfo(model["id"]))
        return self.known_info

    def describe(self) -> dict[str, str]:
        """Return the model and the version, for the report, if the server has told them."""
        if (info := self.known_info) is None:
            return {}
        return {"model": info.model} | ({"version": str(info.version)} if info.version else {})

    def detokenize(self, token: int) -> str:
        answer = self.transport.optional_json("/detokenize", {"model": self.info().model, "tokens": [token]})
        return str(answer.get("prompt") or answer.get("content") or "")

    def counters(self) -> Counters | None:
        """Return the server's counters, or None if it has shown none so far."""
        kept_by_server = filter(None, (engine.read_counters(self.transport) for engine in self._engines))
        sources = [*kept_by_server, *self._counted_in_replies]
        return sum(sources, Counters()) if sources else None

    def counted_since(self, before: Counters | None) -> Counters:
        """Return what the server has counted since an earlier call of `counters`. Raise if it has none."""
        if (now := self.counters()) is None:
            raise Inconclusive("the server shows no counters of drafts and cache hits: are its statistics turned off?")
        return now - (before or Counters())

    def _events(self, path: str, body: dict[str, Any], prompt: Prompt) -> Iterator[Any]:
        """Yield the events of a stream, and cut it off if it goes on far beyond the tokens that were asked for."""
        room = MOST_EVENTS_PER_TOKEN * (body["max_tokens"] + 4)
        for event in self.transport.events(path, body, _has_tokens, _prompt_tokens(prompt)):
            if _has_tokens(event) and (room := room - 1) < 0:
                raise self.transport.failure("endless-answer", "the stream goes on far beyond max_tokens")
            yield event

    def events_of(self, body: dict[str, Any], prompt: Prompt) -> Generator[dict[str, Any], None, None]:
        """Send a completion or a chat as it is, and yield the events of its stream, or else its one answer."""
        path = CHAT if "messages" in body else COMPLETIONS
        counters = None
        if body.get("stream"):
            events = self._events(path, body, prompt)
        else:
            events = iter([self.transport.request(path, body, _prompt_tokens(prompt))])
        for event in events:
            counters = self._counters_in(event) or counters
            yield event
        self._counted_in_replies += [counters] if counters else []

    def _counters_in(self, event: dict[str, Any]) -> Counters | None:
        return next(filter(None, (engine.counters_in(event) for engine in self._engines)), None)

    def _body(self, count: int, cached: bool) -> dict[str, Any]:
        """Return a request for greedy tokens. It overrides the server's defaults, since a penalty punishes copying."""
        body = {"model": self.info().model, "max_tokens": count, "temperature": 0, "seed": 0}
        body |= {"presence_penalty": 0, "frequency_penalty": 0}
        for engine in self._engines:
            body |= engine.request_fields(cached=cached)
        return body

    def generate(
        self,
        prompt: Prompt,
        count: int,
        *,
        logprobs: int = 0,
        cached: bool = False,
        on_first: Callable[[], None] | None = None,
        **fields: Any,
    ) -> Reply:
        """Stream a completion, and call `on_first` when its first token comes."""
        body = self._body(count, cached) | fields | {"stream_options": {"include_usage": True}}
        if self._chat_only:
            body = {name: value for name, value in body.items() if value is not None}  # Lucebox refuses a null seed
            body["messages"] = [{"role": "user", "content": prompt if isinstance(prompt, str) else text_of(*prompt)}]
            body["chat_template_kwargs"] = {"enable_thinking": False}
        else:
            body |= {"prompt": prompt, "ignore_eos": True}
        if logprobs:
            body["logprobs"] = logprobs
        reply = Reply()
        counters = None
        start = time.perf_counter()
        with openai_format():
            for event in self._events(CHAT if self._chat_only else COMPLETIONS, body, prompt):
                counters = self._counters_in(event) or counters
                for choice in event.get("choices") or []:
                    reply.logprobs += _top_logprobs(choice.get("logprobs") or {})
                    if text := choice["delta"].get("content") if self._chat_only else choice["text"]:
                        if not reply.text:
                            reply.first_seconds = time.perf_counter() - start
                            if on_first:
                                on_first()
                        reply.text += text
                        reply.count += 1
                        reply.pieces.append(text)
                        reply.arrivals.append(time.perf_counter())
                reply.count = (event.get("usage") or {}).get("completion_tokens") or reply.count
        self._counted_in_replies += [counters] if counters else []
        return reply

    def accepted_share(self, prompt: str, count: int) -> float | None:
        """Return the share of drafts that were accepted in the answer to one chat, if the server tells that."""
        body = self._body(count, cached=False) | {"messages": [{"role": "user", "content": prompt}]}
        answer = self.transport.request(CHAT, body, _prompt_tokens(prompt))
        with openai_format():
            shares = (engine.accepted_share(answer) for engine in self._engines)
            return next((share for share in shares if share is not None), None)

    def generate_together(self, prompts: Sequence[Prompt], count: int) -> list[Reply]:
        """Send several prompts in one request, so that they arrive at once and in this order."""
        body = self._body(count, cached=True) | {"prompt": list(prompts), "ignore_eos": True}
        with openai_format():
            answer = self.transport.request(COMPLETIONS, body, sum(map(_prompt_tokens, prompts)))
            choices = sorted(answer["choices"], key=lambda one: one["index"])
            return [Reply(choice["text"], count) for choice in choices]

    def chat(self, question: str, count: int, *, stream: bool, **options: Any) -> Message:
        message = Message()
        body = self._body(count, cached=False) | {"messages": [{"role": "user", "content": question}], **options}
        with openai_format():
            for event in self._events(CHAT, body, question) if stream else [self.transport.request(CHAT, body)]:
                for choice in event.get("choices") or []:
                    message.add(choice)
        return message
