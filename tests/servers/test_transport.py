"""Refusals, dead engines and replies that drip. The errors are as `create_error_response` of vLLM 0.35.0 made them."""

import json
import resource
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tqconf.outcomes.errors import HarnessError, Violation
from tqconf.servers import remote
from tqconf.servers.transport import Rejected


def error(code, kind, message):
    return json.dumps({"error": {"message": message, "type": kind, "param": None, "code": code}})


LOGPROBS = error(400, "BadRequestError", "Requested sample logprobs of 20, which is greater than max allowed: 5")
QUEUE_FULL = error(503, "Service Unavailable", "The engine is currently busy and cannot accept new requests.")
FAULTED = error(503, "Service Unavailable", "The engine has faulted and cannot accept new requests.")
DEAD = error(500, "InternalServerError", "The server had an error while processing your request.")
LLAMA = json.dumps({"code": 400, "message": "exceeds the available context size", "type": "exceed_context_size_error"})
TOKEN = 'data: {"choices": [{"text": "t1"}]}\n\n'
MODELS = json.dumps({"data": [{"id": "scripted"}]})
OK = "HTTP/1.0 200 OK\r\n\r\n"


def status(code, body=""):
    return f"HTTP/1.0 {code} No\r\n\r\n{body}"


def stream(*lines):
    return OK + "".join(f"{line}\n\n" for line in lines) + "data: [DONE]\n\n"


@contextmanager
def serving(answers, seconds=30):
    """Yield a client. An answer is its raw text, or a list of pieces that come a twentieth of a second apart."""
    answers = {"/v1/models": OK + MODELS, "/health": OK} | answers
    completed = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            answer = answers.get(self.path, status(404))
            with suppress(ConnectionError):
                for piece in [answer] if isinstance(answer, str) else answer:
                    self.wfile.write(piece.encode())
                    time.sleep(0 if isinstance(answer, str) else 0.05)
                completed.append(self.path)

        do_GET = do_POST = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        client = remote.connect(f"127.0.0.1:{server.server_port}", seconds)
        client.completed = completed
        try:
            yield client
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("answer", "kind", "words"),
    [
        (stream(f"data: {LOGPROBS}"), Rejected, "greater than max allowed: 5"),
        (stream(f"error: {LLAMA}"), Rejected, "available context size"),
        (stream(f"data: {error('invalid_request_error', 'invalid_request_error', 'no')}"), Rejected, "rejected"),
        (stream(f"data: {QUEUE_FULL}"), HarnessError, "too busy.*currently busy"),
        (stream(TOKEN, f"data: {QUEUE_FULL}"), HarnessError, "too busy"),
        (status(503, QUEUE_FULL), HarnessError, "too busy.*currently busy"),
        (status(502, "<title>502 Bad Gateway</title>"), HarnessError, "its proxy.*Bad Gateway"),
    ],
    ids=["logprobs", "llama", "named-type", "queue-in-stream", "queue-after-a-token", "queue", "gateway"],
)
def test_polite_refusal_is_no_crash(answer, kind, words):
    with serving({"/v1/completions": answer}) as client:
        with pytest.raises(kind, match=words):
            client.generate([1], 2)

        assert client.healthy()


@pytest.mark.parametrize(
    ("answer", "others"),
    [
        (stream(f"data: {DEAD}"), {}),
        (stream("error: not JSON"), {}),
        (stream(TOKEN, f"data: {error(400, 'BadRequestError', 'invalid literal for int()')}"), {}),
        (status(503, FAULTED), {}),
        (status(503), {"/health": status(503)}),
        (stream(f"data: {QUEUE_FULL}"), {"/health": status(503)}),
    ],
    ids=["dead", "unreadable", "accident-after-a-token", "faulted", "unhealthy", "unhealthy-in-stream"],
)
def test_dead_engine_is_still_a_crash(answer, others):
    with serving({"/v1/completions": answer} | others) as client, pytest.raises(Violation) as caught:
        client.generate([1], 2)

    assert caught.value.symptom == "crash"


def test_gateway_without_a_server_behind_it_is_not_busy():
    with serving({"/v1/models": status(503), "/health": status(404)}) as client, pytest.raises(Violation):
        client.info()


# Each would be whole and right after five seconds.
DRIPS = {
    "headers": ["HTTP/1.0 200 OK\r\nX-Slow: ", *"x" * 100, "\r\n\r\n{}"],
    "body": [OK, *" " * 100, "{}"],
    "body-of-known-length": ["HTTP/1.0 200 OK\r\nContent-Length: 102\r\n\r\n", *" " * 100, "{}"],
}


@pytest.mark.parametrize("drip", DRIPS.values(), ids=DRIPS)
def test_reply_that_drips_is_cut_off(drip):
    with serving({"/slow": drip}, seconds=0.3) as client:
        assert client.transport.optional("/slow") is None
        assert not client.transport.lacks("/slow")
        assert not client.transport.broken
        with pytest.raises(Violation, match=r"no answer within 0\.3 s"):
            client.transport.request("/slow")
        with pytest.raises(Violation, match="no answer within"):
            list(client.transport.events("/slow", {}, bool, 0))

        assert client.completed == []


def test_stream_may_outlast_the_limit_while_tokens_come():
    with serving({"/v1/completions": [OK, *[TOKEN] * 50, "data: [DONE]\n\n"]}, seconds=2) as client:
        assert client.generate([1], 50).count == 50


def test_suite_that_is_out_of_file_descriptors_does_not_blame_the_server():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with serving({}) as client:
        client.info()
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            with pytest.raises(HarnessError, match="Too many open files"):
                client.generate([1], 1)
            with pytest.raises(HarnessError, match="Too many open files"):
                client.healthy()
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
