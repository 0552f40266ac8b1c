"""HTTP to one server, with each way of failing given its meaning."""

import json
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx

from tqconf.core.blame import blame_by_control
from tqconf.core.errors import HarnessError, Inconclusive, Violation
from tqconf.core.output import excerpt

Explain = Callable[[], tuple[str, str | None]]  # why the server may have failed, and the known fault if it is one
MOST_ANSWER_MIB = 64  # the longest answer that a case asks for has about 2
# Each so many tokens of a prompt add the limit for a silence once more. A prefill of 262K was reported at 311 s.
TOKENS_PER_LIMIT = 32768
CONNECT_SECONDS = 10


class Rejected(HarnessError):
    """The server declined a request, and said why."""


class ControlFailed(Inconclusive):
    """The control crashed or hung, which says nothing about the server that it is compared with."""


class Transport:
    def __init__(self, url: str | httpx.URL, seconds: float, key: str = "", explain: Explain | None = None) -> None:
        """Prepare requests to a URL. `seconds` is the longest silence after a short prompt that is not a hang."""
        self.url = httpx.URL(url)
        self.seconds = seconds
        self.is_control = False
        self.broken = False  # it has crashed or hung, even if it still reports itself healthy
        self._explain = explain or (lambda: ("", None))
        try:
            self._http = httpx.Client(
                base_url=self.url.copy_with(query=None),
                params=self.url.params,
                headers={"Authorization": f"Bearer {key}"} if key else {},
                limits=httpx.Limits(max_keepalive_connections=0),  # a server may drop an idle one just as it is reused
                trust_env=self.url.host not in ("127.0.0.1", "localhost", "::1"),
            )
        except (ImportError, ValueError, httpx.InvalidURL) as error:
            if not (names := [name for name in os.environ if re.fullmatch("(all|https?|no)_proxy", name.lower())]):
                raise
            problem = f"the proxy settings in {' and '.join(sorted(names))} cannot be used: {error}"
            raise HarnessError(f"{problem}\nUnset them, if the server can be reached without a proxy.") from None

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

    def assert_alive(self, path: str) -> None:
        """Fail if the server no longer answers, or answers with a server error. Any other answer will do."""
        with suppress(Rejected), self._response(path, None, self.seconds, after="after its last answer, "):
            pass

    def request(self, path: str, body: dict[str, Any] | None = None, prompt_tokens: int = 0) -> dict[str, Any]:
        with self._response(path, body, self._limit(prompt_tokens)) as response:
            return _json_object(self._text(response))

    def events(
        self, path: str, body: dict[str, Any], has_tokens: Callable[[Any], bool], prompt_tokens: int
    ) -> Iterator[Any]:
        """Send a request, and yield the events of its stream. Only those with tokens put off the deadline."""
        seconds = self._limit(prompt_tokens)
        with self._response(path, body | {"stream": True}, seconds) as response:
            if "event-stream" not in response.headers.get("content-type", "event-stream"):
                raise HarnessError(f"the server did not stream its answer: {excerpt(self._text(response))}")
            heard = time.monotonic()
            unfinished = b""
            for chunk in self._chunks(response):
                *lines, unfinished = re.split(rb"[\r\n]", unfinished + chunk)  # U+2028 and its like are only text
                for field, _, data in (line.decode(errors="replace").partition(":") for line in lines):
                    if data.strip() == "[DONE]":
                        return
                    if field == "error" or (field == "data" and "error" in (event := _json_object(data))):
                        raise self.failure("crash", f"the stream ended with {excerpt(data.strip(), 300)}")
                    if field == "data":
                        heard = time.monotonic() if has_tokens(event) else heard
                        yield event
                if time.monotonic() - heard > seconds:
                    raise httpx.ReadTimeout("")
            if unfinished.partition(b":")[2].strip() != b"[DONE]":
                raise httpx.ReadError("")

    def failure(self, symptom: str, what: str) -> Exception:
        """Mark the server as broken, and return the exception for that, with the cause from its log."""
        self.broken = True
        cause, fault = self._explain()
        violation = Violation(symptom, ": ".join(filter(None, [what, cause])), fault=fault)
        return blame_by_control(violation, control_passes=not self.is_control, if_shared=ControlFailed)

    def _limit(self, prompt_tokens: int) -> float:
        return self.seconds * (1 + prompt_tokens / TOKENS_PER_LIMIT)

    def _chunks(self, response: httpx.Response) -> Iterator[bytes]:
        size = 0
        for chunk in response.iter_bytes():
            size += len(chunk)
            if size > MOST_ANSWER_MIB * 2**20:
                raise self.failure("endless-answer", f"the answer goes on past {MOST_ANSWER_MIB} MiB")
            yield chunk

    def _text(self, response: httpx.Response) -> str:
        start = time.monotonic()
        chunks = []
        for chunk in self._chunks(response):
            chunks.append(chunk)
            if time.monotonic() - start > self.seconds:
                raise httpx.ReadTimeout("")
        return b"".join(chunks).decode(errors="replace")

    @contextmanager
    def _response(
        self, path: str, body: dict[str, Any] | None, seconds: float, after: str = ""
    ) -> Iterator[httpx.Response]:
        """Send a request. A server that is busy and says when to come back is asked again, up to the time limit."""
        deadline = time.monotonic() + seconds
        timeout = httpx.Timeout(seconds, connect=CONNECT_SECONDS)
        try:
            while True:
                with self._http.stream("POST" if body else "GET", path, json=body, timeout=timeout) as response:
                    if response.is_success:
                        yield response
                        return
                    wait = _seconds_to_wait(response)
                    if wait is None or time.monotonic() + wait > deadline:
                        raise self._refusal(response, after)
                time.sleep(wait)
        except httpx.ReadTimeout:
            raise self.failure("hang", f"{after}no answer within {round(seconds, 1):g} s") from None
        except httpx.HTTPError as error:
            raise self.failure("crash", f"{after}the server stopped answering ({type(error).__name__})") from None

    def _refusal(self, response: httpx.Response, after: str) -> Exception:
        status = response.status_code
        text = self._text(response)
        said = f"HTTP {status} {excerpt(' '.join(text.split()), 300)}"
        if status in (401, 403) and not after:
            return HarnessError(f"{said}: put the server's key in TQCONF_API_KEY")
        if status in (407, 408, 429) or _seconds_to_wait(response) is not None:
            return HarnessError(f"the server or its proxy is too busy for the suite: {said}")
        if status < 500 or status == 501 or "--jinja" in text:  # llama-server answers 500 to tools without that flag
            return Rejected(f"the server rejected a request: {said}")
        return self.failure("crash", after + said)


def _seconds_to_wait(response: httpx.Response) -> float | None:
    """Return how long a busy server asks to be left alone. A date in place of a number counts as a second."""
    if response.status_code not in (429, 503) or "retry-after" not in response.headers:
        return None
    return max(float(asked), 0.1) if (asked := response.headers["retry-after"]).isdecimal() else 1


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(text), dict):
            return parsed
    raise HarnessError(f"the server's answer is not a JSON object: {excerpt(text)}")
