"""Send a schedule to a server, and record its history. Nothing is judged here."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from threading import Event
from typing import Any

from tqconf.canaries import Canary
from tqconf.canaries.vocabulary import FILLERS, name_of, text_of, tokens_in
from tqconf.outcomes.errors import Violation
from tqconf.servers.api import Counters, Load
from tqconf.servers.client import COMPLETIONS, Client, Message, openai_format
from tqconf.servers.engines.base import ServingEngine
from tqconf.servers.transport import Rejected
from tqconf.traffic.history import Choice, Exchange, History
from tqconf.traffic.schedule import Request, Schedule, Session

SETTLING_SECONDS = 10  # for a server to notice that its clients have left; and three more of its answers
LONGEST_PAUSE = 1.6  # seconds


def _add_logprobs(choice: Choice, logprobs: dict[str, Any]) -> None:
    for step in logprobs.get("content") or []:
        choice.logprobs.append((step["token"], step["logprob"]))
        choice.top_logprobs.append({top["token"]: top["logprob"] for top in step["top_logprobs"]})
    choice.logprobs += zip(logprobs.get("tokens") or [], logprobs.get("token_logprobs") or [], strict=False)
    choice.text_offsets += logprobs.get("text_offset") or []
    choice.top_logprobs += [top or {} for top in logprobs.get("top_logprobs") or []]


def _add(exchange: Exchange, event: dict[str, Any]) -> None:
    exchange.usage = event.get("usage") or exchange.usage
    exchange.prompt_token_ids = event.get("prompt_token_ids") or exchange.prompt_token_ids
    for part in event.get("choices") or []:
        choice = exchange.choices.setdefault(part.get("index", 0), Choice())
        if exchange.request.chat:
            choice.message.add(part)
            (new := Message()).add(part)
            text = "".join([new.reasoning, new.text, *map("".join, new.calls.values())])
        else:
            choice.text += (text := part["text"])
        choice.text_after_finish += text if choice.finish_reasons else ""
        choice.finish_reasons += filter(None, [part.get("finish_reason")])
        choice.stop_reasons += [part["stop_reason"]] if part.get("finish_reason") and "stop_reason" in part else []
        exchange.arrivals += [time.monotonic()] if text else []
        exchange.prompt_token_ids = part.get("prompt_token_ids") or exchange.prompt_token_ids
        choice.token_ids += part.get("token_ids") or []
        _add_logprobs(choice, part.get("logprobs") or {})
        for scores in part.get("prompt_logprobs") or []:
            choice.prompt_logprobs.append({int(token): one["logprob"] for token, one in (scores or {}).items()})
            choice.prompt_ranks.append({int(token): one.get("rank") for token, one in (scores or {}).items()})


class Sender:
    def __init__(self, client: Client, engine: ServingEngine, canary: Canary) -> None:
        self._text_of: Callable[[int], str] = text_of if canary.reads_text else name_of
        self._client = client
        self._engine = engine
        self._stopping = Event()
        self._exchanges: list[Exchange] = []

    def _body(self, request: Request) -> dict[str, Any]:
        grammar = [list(map(self._text_of, place)) for place in request.fields.structured_outputs or ()] or None
        own = {"max_tokens": request.max_tokens, "structured_outputs": grammar}
        fields = self._engine.spell_fields(vars(request.fields) | own)
        usage = {"stream_options": {"include_usage": True}} if request.fields.stream else {}
        if chat := request.chat:
            variables = chat.body.get("chat_template_kwargs", {}) | {"opening": text_of(request.prompt[0])}
            return {
                "model": self._client.info().model,
                **fields,
                **usage,
                **chat.body,
                "chat_template_kwargs": variables,
            }
        prompt = [request.prompt, *more] if (more := fields.pop("more_prompts", None)) else request.prompt
        return {"model": self._client.info().model, "prompt": prompt, **fields, **usage}

    def _read(self, exchange: Exchange, events: Iterable[dict[str, Any]]) -> None:
        enough = exchange.request.hang_up_after_tokens
        for event in events:
            _add(exchange, event)
            if enough and any(len(tokens_in(choice.text)) >= enough for choice in exchange.choices.values()):
                return

    def _exchange(self, request: Request) -> Exchange:
        exchange = Exchange(request, started=time.monotonic())
        body = self._body(request)
        try:
            if request.hang_up_after_seconds is not None:
                self._client.transport.abandon(COMPLETIONS, body, request.hang_up_after_seconds)
            else:
                with openai_format(), closing(self._client.events_of(body, request.prompt)) as events:
                    self._read(exchange, events)
        except Rejected as refusal:
            exchange.refusal = str(refusal)
        except Violation as failure:  # an exception in a parser fails one chat, and need not hide the other aspects
            if not (request.chat and failure.signature.startswith("HTTP") and self._client.has_survived()):
                raise
            exchange.refusal = failure.message
        exchange.ended = time.monotonic()
        return exchange

    def _counted_since(self, before: Counters | None) -> Counters | None:
        now = self._client.counters()
        return now and now - (before or Counters())

    def _run(self, session: Session, *, is_alone: bool) -> None:
        try:
            for request in session:
                if self._stopping.wait(request.wait_seconds):
                    return
                before = self._client.counters() if is_alone else None
                exchange = self._exchange(request)
                is_alone &= not request.hangs_up  # it may go on for a moment
                self._exchanges.append(replace(exchange, counted=self._counted_since(before)) if is_alone else exchange)
        except BaseException:
            self._stopping.set()
            raise

    def _load_at_rest(self, before: Load) -> Load | None:
        """Wait for the server to be no busier than before. Its gauges move only with a step, so give it tiny ones.

        The pauses grow, since llama-server looks for clients that have left only after a second without any request.
        """
        end = time.monotonic() + SETTLING_SECONDS
        late_answers, pause = 0, 0.1
        while (load := self._engine.read_load(self._client.transport)) and load.exceeds(before) and late_answers < 3:
            time.sleep(pause := min(2 * pause, LONGEST_PAUSE))
            self._exchange(Request(list(FILLERS[:8]), 1))
            late_answers += time.monotonic() > end
        return load

    def send(self, schedule: Schedule) -> History:
        load, counters = self._engine.read_load(self._client.transport), self._client.counters()
        is_alone = len(schedule.sessions) == 1
        pool = ThreadPoolExecutor(schedule.clients)
        try:
            for client in [pool.submit(self._run, session, is_alone=is_alone) for session in schedule.sessions]:
                client.result()
        finally:
            self._stopping.set()
            pool.shutdown(wait=False)  # an interrupt must not wait for a server that hangs
        counted = self._counted_since(counters)
        after = load and self._load_at_rest(load)
        if any(request.hangs_up for request in schedule.requests):  # the server may have gone on with those
            counted = self._counted_since(counters)
        return History(sorted(self._exchanges, key=lambda one: one.started), counted, load, after)
