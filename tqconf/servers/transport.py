"""HTTP to one server, with each way of failing given its meaning."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx

from tqconf.core.errors import HarnessError, Violation

Explain = Callable[[], tuple[str, str | None]]  # why the server may have failed, and the known fault if it is one


class Rejected(HarnessError):
    """The server declined a request, and said why."""


class Transport:
    def __init__(self, url: str | httpx.URL, seconds: float, key: str = "", explain: Explain | None = None) -> None:
        """Prepare requests to a URL. `seconds` is the longest silence that is not a hang."""
        self.url = httpx.URL(url)
        self.seconds = seconds
        self._explain = explain or (lambda: ("", None))
        self.broken = False  # it has crashed or hung, even if it still reports itself healthy
        self._http = httpx.Client(
            base_url=self.url.copy_with(query=None),
            params=self.url.params,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(seconds, connect=10),
            limits=httpx.Limits(max_keepalive_connections=0),  # a server may drop an idle one just as it is reused
            trust_env=self.url.host not in ("127.0.0.1", "localhost", "::1"),
        )

    def optional(self, path: str, body: dict[str, Any] | None = None) -> httpx.Response | None:
        """Ask an endpoint that a server need not have. Return None unless it answers with success."""
        try:
            response = self._http.request("POST" if body else "GET", path, json=body, timeout=min(self.seconds, 20))
        except httpx.HTTPError:
            return None
        return response if response.is_success else None

    def optional_json(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        with suppress(HarnessError):
            if response := self.optional(path, body):
                return _json_object(response.text)
        return {}

    def lacks(self, path: str) -> bool:
        """Tell whether an endpoint is absent, by a request that any server which has it rejects."""
        try:
            return self._http.post(path, json={"prompt": None}, timeout=min(self.seconds, 20)).status_code in (404, 405)
        except httpx.HTTPError:
            return False

    def request(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        with self._response(path, body) as response:
            return _json_object(response.read().decode(errors="replace"))

    def events(self, path: str, body: dict[str, Any]) -> Iterator[Any]:
        """Send a request, and yield the events of its stream. Keep-alive lines do not put off the deadline."""
        with self._response(path, body | {"stream": True}) as response:
            if "event-stream" not in response.headers.get("content-type", "event-stream"):
                raise HarnessError(f"the server did not stream its answer: {response.read()[:200]!r}")
            heard = time.monotonic()
            for line in response.iter_lines():
                field, _, data = line.partition(":")
                if data.strip() == "[DONE]":
                    return
                if field in ("data", "error"):
                    if field == "error" or "error" in (event := _json_object(data)):
                        raise self._failure("crash", f"the stream ended with {data.strip()[:300]!r}")
                    heard = time.monotonic()
                    yield event
                elif time.monotonic() - heard > self.seconds:
                    raise httpx.ReadTimeout("")
            raise httpx.ReadError("")

    @contextmanager
    def _response(self, path: str, body: dict[str, Any] | None) -> Iterator[httpx.Response]:
        try:
            with self._http.stream("POST" if body else "GET", path, json=body) as response:
                if not response.is_success:
                    raise self._refusal(response.status_code, response.read().decode(errors="replace"))
                yield response
        except httpx.ReadTimeout:
            raise self._failure("hang", f"no answer within {self.seconds:g} s") from None
        except httpx.HTTPError as error:
            raise self._failure("crash", f"the server stopped answering ({type(error).__name__})") from None

    def _refusal(self, status: int, text: str) -> Exception:
        said = f"HTTP {status} {' '.join(text.split())[:300]!r}"
        if status in (401, 403):
            return HarnessError(f"{said}: put the server's key in TQCONF_API_KEY")
        if status in (407, 408, 429):
            return HarnessError(f"the server or its proxy is too busy for the suite: {said}")
        if status < 500 or status == 501 or "--jinja" in text:  # llama-server answers 500 to tools without that flag
            return Rejected(f"the server rejected a request: {said}")
        return self._failure("crash", said)

    def _failure(self, symptom: str, what: str) -> Violation:
        self.broken = True
        cause, fault = self._explain()
        return Violation(symptom, ": ".join(filter(None, [what, cause])), fault=fault)


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(parsed := json.loads(text), dict):
            return parsed
    raise HarnessError(f"the server's answer is not a JSON object: {text[:200]!r}")
