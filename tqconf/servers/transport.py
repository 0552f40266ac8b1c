"""HTTP to one server, with each way of failing given its meaning."""

import errno
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx

from tqconf.outcomes.blame import blame_by_control
from tqconf.outcomes.errors import HarnessError, Inconclusive, Violation
from tqconf.servers.deadline import Deadline
from tqconf.text.output import excerpt

Explain = Callable[[], tuple[str, str | None, str]]  # as `ServerProcess.root_cause`
MOST_ANSWER_MIB = 64  # the longest answer that a case asks for has about 2
# Each so many tokens of a prompt add the limit for a silence once more. A prefill of 262K was reported at 311 s.
TOKENS_PER_LIMIT = 32768
CONNECT_SECONDS = 10
OPTIONAL_SECONDS = 20
# For an error within a stream that names its type and has no number.
_STATUS_OF_TYPE = {"invalid_request": 400, "rate_limit": 429, "unavailable": 503, "overloaded": 503}
_OUR_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class Rejected(HarnessError):
    """The server declined a request, and said why."""


class Gone(Inconclusive):
    """A server that someone else started has ended between two requests."""


class ControlFailed(Inconclusive):
    """The control crashed or hung, which says nothing about the server that it is compared with."""

    signature = ""  # as that of a Violation


class _AnswerTooLong(httpx.HTTPError):
    pass


class Transport:
    def __init__(self, url: str | httpx.URL, seconds: float, key: str = "", explain: Explain | None = None) -> None:
        """Prepare requests to a URL. `seconds` is the longest silence after a short prompt that is not a hang."""
        self.url = httpx.URL(url)
        self.seconds = seconds
        self.is_control = False
        self.is_watched = True  # whether the suite started it, and so can tell a crash from a stop
        self.broken = False  # it has crashed or hung, even if it still reports itself healthy
        self.health_paths: set[str] = set()  # a server whose engine is dead answers these with a server error
        self._explain = explain or (lambda: ("", None, ""))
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
        response = self._ask_briefly(path, body)
        return response if response is not None and response.is_success else None

    def optional_json(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        with suppress(HarnessError):
            if response := self.optional(path, body):
                return _json_object(response.text)
        return {}

    def lacks(self, path: str) -> bool:
        """Tell whether an endpoint is absent, by a request that any server which has it rejects."""
        response = self._ask_briefly(path, {"prompt": None})
        return response is not None and response.status_code in (404, 405)

    def assert_alive(self) -> None:
        """Fail if the server no longer answers, or answers with a server error. Any other answer will do."""
        after = "after its last answer, "
        for path in self.health_paths:
            with suppress(Rejected), self._response(path, None, Deadline(self.seconds), after):
                pass

    def request(self, path: str, body: dict[str, Any] | None = None, prompt_tokens: int = 0) -> dict[str, Any]:
        deadline = Deadline(self._limit(prompt_tokens))
        with self._response(path, body, deadline) as response:
            return _json_object(_text(response, deadline))

    def events(
        self, path: str, body: dict[str, Any], has_tokens: Callable[[Any], bool], prompt_tokens: int
    ) -> Iterator[Any]:
        """Send a request, and yield the events of its stream. Only those with tokens put off the deadline."""
        deadline = Deadline(self._limit(prompt_tokens))
        with self._response(path, body | {"stream": True}, deadline) as response:
            if "event-stream" not in response.headers.get("content-type", "event-stream"):
                raise HarnessError(f"the server did not stream its answer: {excerpt(_text(response, deadline))}")
            has_begun = False
            unfinished = b""
            for chunk in _chunks(response, deadline):
                *lines, unfinished = re.split(rb"[\r\n]", unfinished + chunk)  # U+2028 and its like are only text
                for field, _, data in (line.decode(errors="replace").partition(":") for line in lines):
                    if data.strip() == "[DONE]":
                        return
                    if field == "error" or (field == "data" and "error" in (event := _json_object(data))):
                        raise self._error_in_stream(data.strip(), has_begun=has_begun)
                    if field == "data":
                        if has_tokens(event):
                            has_begun = True
                            deadline.restart()
                        yield event
            if unfinished.partition(b":")[2].strip() != b"[DONE]":
                raise httpx.ReadError("")

    def abandon(self, path: str, body: dict[str, Any], seconds: float) -> None:
        """Send a request, and hang up after so many seconds, whatever has become of it."""
        deadline = Deadline(seconds)
        with suppress(httpx.HTTPError), self._exchange(path, body, deadline) as response:
            _text(response, deadline)

    def failure(self, symptom: str, what: str, event: str = "", answer: str = "") -> Exception:
        """Mark the server as broken, and return the exception for that, with the cause from its log.

        Its signature is the name of the `event`, and the error in the log or else in the server's `answer`.
        """
        self.broken = True
        cause, fault, error = self._explain()
        signature = ": ".join(filter(None, [event, error or answer]))
        violation = Violation(symptom, ": ".join(filter(None, [what, cause])), fault=fault, signature=signature)
        blamed = blame_by_control(violation, control_passes=not self.is_control, if_shared=ControlFailed)
        if isinstance(blamed, ControlFailed):
            blamed.signature = signature or symptom
        return blamed

    def _limit(self, prompt_tokens: int) -> float:
        return self.seconds * (1 + prompt_tokens / TOKENS_PER_LIMIT)

    @contextmanager
    def _exchange(self, path: str, body: dict[str, Any] | None, deadline: Deadline) -> Iterator[httpx.Response]:
        """Send a request once. Connecting, the headers and the body all have to be through by the deadline."""
        timeout = httpx.Timeout(deadline.seconds, connect=min(deadline.seconds, CONNECT_SECONDS))
        method = "POST" if body else "GET"
        try:
            with (
                deadline.enforced() as extensions,
                self._http.stream(method, path, json=body, timeout=timeout, extensions=extensions) as response,
            ):
                yield response
        except (httpx.HTTPError, OSError) as error:
            if shortage := _shortage_behind(error):
                raise HarnessError(f"this machine cannot open a connection: {shortage}; see `ulimit -a`") from None
            if isinstance(error, httpx.ProxyError):
                raise HarnessError(f"the proxy does not pass requests on to the server: {error}") from None
            if not deadline.seconds_left:
                raise httpx.ReadTimeout("") from None
            raise

    def _ask_briefly(self, path: str, body: dict[str, Any] | None = None) -> httpx.Response | None:
        """Return the whole answer, whatever its status, or None if none comes. The server is not blamed for that."""
        deadline = Deadline(min(self.seconds, OPTIONAL_SECONDS))
        with suppress(httpx.HTTPError), self._exchange(path, body, deadline) as response:
            return httpx.Response(response.status_code, text=_text(response, deadline))
        return None

    @contextmanager
    def _response(
        self, path: str, body: dict[str, Any] | None, deadline: Deadline, after: str = ""
    ) -> Iterator[httpx.Response]:
        """Send a request. A server that is busy and says when to come back is asked again, up to the deadline."""
        try:
            while True:
                with self._exchange(path, body, deadline) as response:
                    if response.is_success:
                        yield response
                        return
                    wait = _seconds_to_wait(response)
                    if wait is None or 2 * wait > deadline.seconds_left:  # the answer needs time too
                        text = _text(response, deadline)
                        said = f"HTTP {response.status_code} {excerpt(' '.join(text.split()), 300)}"
                        if wait is not None:
                            raise _too_busy(said)
                        raise self._refusal(response.status_code, text, said, after)
                time.sleep(wait)
        except httpx.ReadTimeout:
            raise self.failure("hang", f"{after}no answer within {round(deadline.seconds, 1):g} s") from None
        except _AnswerTooLong as error:
            raise self.failure("endless-answer", str(error)) from None
        except httpx.HTTPError as error:
            if isinstance(error, httpx.ConnectError) and not self.is_watched:
                self.broken = True
                found = "the server no longer takes connections, and no request of the suite was under way"
                raise Gone(f"{found}. Its log tells whether it crashed or was stopped: tqconf diagnose LOG") from None
            what = f"{after}the server stopped answering ({type(error).__name__})"
            raise self.failure("crash", what, "disconnected") from None

    def _error_in_stream(self, text: str, *, has_begun: bool) -> Exception:
        """vLLM sends HTTP 200 before it looks at a request, so the status of a refusal comes within the stream."""
        status = _status_within(text)
        if has_begun and status not in (429, 503):  # it had accepted the request; vLLM calls any ValueError a 400
            status = 500
        return self._refusal(status, text, f"the stream ended with {excerpt(text, 300)}")

    def _refusal(self, status: int, text: str, said: str, after: str = "") -> Exception:
        if status in (401, 403) and not after:
            return HarnessError(f"{said}: put the server's key in TQCONF_API_KEY")
        if status in (407, 408, 429) or (status in (502, 503, 504) and not after and self._is_only_busy(text)):
            return _too_busy(said)
        if status < 500 or status == 501 or "--jinja" in text:  # llama-server answers 500 to tools without that flag
            return Rejected(f"the server rejected a request: {said}")
        return self.failure("crash", after + said, f"HTTP {status}", text)

    def _is_only_busy(self, text: str) -> bool:
        """Tell a full queue or a gateway's error from a dead engine. A gateway may pass on only the paths of /v1."""
        if "engine has faulted" in text:  # vLLM with --enable-fault-tolerance, which stays up
            return False
        answers = (self._ask_briefly(path) for path in (*self.health_paths, "/v1/models"))
        return all(answer is not None and not answer.is_server_error for answer in answers)


def _too_busy(said: str) -> HarnessError:
    """The request is not sent again unasked: it would miss its batch, and its wait would count as slowness."""
    advice = "Test it while it is idle, and raise any limit on its queue"
    return HarnessError(f"the server or its proxy is too busy for the suite: {said}. {advice}")


def _status_within(text: str) -> int:
    """Return the HTTP status that an error within a stream stands for, or 500 if it does not say."""
    with suppress(HarnessError):
        event = _json_object(text)
        fields = event["error"] if isinstance(event.get("error"), dict) else event
        if re.fullmatch(r"[45]\d\d", str(fields.get("code"))):
            return int(fields["code"])
        return next((status for name, status in _STATUS_OF_TYPE.items() if name in str(fields.get("type"))), 500)
    return 500


def _shortage_behind(error: BaseException | None) -> str | None:
    """Return what this process has run out of, if that caused the error."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in _OUR_SHORTAGES:
            return error.strerror
        error = error.__cause__ or error.__context__
    return None


def _chunks(response: httpx.Response, deadline: Deadline) -> Iterator[bytes]:
    size = 0
    for chunk in response.iter_bytes():
        size += len(chunk)
        if size > MOST_ANSWER_MIB * 2**20:
            raise _AnswerTooLong(f"the answer goes on past {MOST_ANSWER_MIB} MiB")
        yield chunk
    if not deadline.seconds_left:  # a body of no stated length seems to end when its connection is shut down
        raise httpx.ReadTimeout("")


def _text(response: httpx.Response, deadline: Deadline) -> str:
    return b"".join(_chunks(response, deadline)).decode(errors="replace")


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
