"""Plants a fault in a real server's requests or answers, on their way from and to the suite."""

import itertools
import json
import threading
import time
from contextlib import contextmanager, nullcontext, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


def unchanged(*arguments):
    pass


@contextmanager
def proxy(
    url,
    change=unchanged,
    *,
    change_request=unchanged,
    change_event=unchanged,
    key=None,
    chat_only=False,
    serial=False,
    port=0,
):
    """Yield the proxy's URL. `change(choice, request, step)` edits or delays each choice of each answer."""
    requests = itertools.count()
    turn = threading.Lock() if serial else nullcontext()

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if key and self.headers.get("Authorization") != f"Bearer {key}":
                self.send_error(401)
            elif chat_only and self.path == "/v1/completions":
                self.send_error(404)
            else:
                with turn, suppress(ConnectionError):
                    self.forward(body)

        def forward(self, body):
            generates = "completions" in self.path
            if generates and (fields := json.loads(body)).get("prompt", True):
                change_request(fields)
                body = json.dumps(fields)
            options = {"headers": {"Content-Type": "application/json"}, "timeout": 120, "trust_env": False}
            with httpx.stream(self.command, url + self.path, content=body, **options) as answer:
                self.send_response(answer.status_code)
                self.send_header("Content-Type", answer.headers["Content-Type"])
                self.end_headers()
                request = next(requests) if generates else None
                for step, line in enumerate(filter(None, answer.iter_lines())):
                    line = line.replace("llamacpp", "other") if chat_only else line
                    start = line.find("{")
                    if generates and start >= 0:
                        event = json.loads(line[start:])
                        change_event(event)
                        for choice in event.get("choices", []):
                            change(choice, request, step)
                        line = line[:start] + json.dumps(event)
                    self.wfile.write(f"{line}\n\n".encode())

        do_GET = do_POST = relay

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def replacing(at, text):
    """Replace the text of each step for which `at(step)` holds."""

    def change(choice, request, step):
        if choice.get("text") and at(step):
            choice["text"] = text

    return change


def paced(seconds):
    """Send each token `seconds(request)` after the one before, which has to be slower than the server."""
    due = {}

    def change(choice, request, step):
        due[request] = due[request] + seconds(request) if step else time.monotonic()
        time.sleep(max(due[request] - time.monotonic(), 0))

    return change


def wrong_beside_another():
    """Spoil a token whenever the step before it was another request's, which only happens in a batch."""
    last = [None]

    def change(choice, request, step):
        if step and last[0] != request and choice.get("text"):
            choice["text"] = " t2000"
        last[0] = request

    return change


def drop_arguments(choice, request, step):
    for call in choice.get("delta", {}).get("tool_calls", []):
        call["function"]["arguments"] = call["function"].get("arguments", "").replace("unit", "")


def drop_third_delta(choice, request, step):
    if step == 3 and "delta" in choice:
        choice["delta"]["content"] = ""


def double_the_brace(choice, request, step):
    if "message" in choice:
        choice["message"]["content"] = "{" + choice["message"]["content"]


def drop_logprobs(choice, request, step):
    choice.pop("logprobs", None)


def scale_logprobs(choice, request, step):
    for entry in (choice.get("logprobs") or {}).get("content", []):
        for top in entry["top_logprobs"]:
            top["logprob"] *= 0.85


def forget_drafts_on_a_cache_hit(event):
    if event.get("timings", {}).get("cache_n"):
        event["timings"].pop("draft_n", None)


def cut_long_prompts(fields):
    fields["prompt"] = fields["prompt"][:300]


def ignore_top_p(fields):
    fields |= {"top_p": 1, "min_p": 0}


def keeping_a_stale_token():
    """Let the model read the last token of the request before, as from a slot that was not cleared."""
    left = []

    def change_request(fields):
        own = fields["prompt"]
        fields["prompt"] = [own[0], *left, *own[1 + len(left) :]] if len(own) > 60 else own
        left[:] = own[-1:]

    return change_request


def spoiling_cached_prompts():
    """Swap two tokens of a prompt that was seen before, as a cache does that restores rows in the wrong order."""
    seen = []

    def change_request(fields):
        prompt = list(fields["prompt"])
        if prompt in seen:
            fields["prompt"][4:6] = prompt[5], prompt[4]
        seen.append(prompt)

    return change_request


def losing_the_hit(at):
    """Compute a prompt anew whenever `at(n)` holds for its nth send, counted from 1."""
    seen = []

    def change_request(fields):
        seen.append(fields["prompt"])
        if at(seen.count(fields["prompt"])):
            fields["cache_prompt"] = False

    return change_request
