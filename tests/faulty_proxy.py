"""Plants a fault in a real server's answers, on their way to the suite."""

import itertools
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


@contextmanager
def proxy(url, change, key=None, cut_prompts_to=None, chat_only=False, change_event=None):
    """Yields its own URL. `change(choice, request, step)` edits or delays each choice."""
    requests = itertools.count()

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if key and self.headers.get("Authorization") != f"Bearer {key}":
                self.send_error(401)
                return
            if chat_only and self.path == "/v1/completions":
                self.send_error(404)
                return
            if cut_prompts_to and "prompt" in (fields := json.loads(body or "{}")):
                body = json.dumps(fields | {"prompt": fields["prompt"][:cut_prompts_to]})
            headers, generates = {"Content-Type": "application/json"}, "completions" in self.path
            with httpx.stream(
                self.command, url + self.path, content=body, headers=headers, timeout=120, trust_env=False
            ) as answer:
                self.send_response(answer.status_code)
                self.send_header("Content-Type", answer.headers["Content-Type"])
                self.end_headers()
                request = next(requests) if generates else None
                for step, line in enumerate(filter(None, answer.iter_lines())):
                    line = line.replace("llamacpp", "other") if chat_only else line
                    start = line.find("{")
                    if generates and start >= 0:
                        event = json.loads(line[start:])
                        if change_event:
                            change_event(event)
                        for choice in event.get("choices", []):
                            change(choice, request, step)
                        line = line[:start] + json.dumps(event)
                    self.wfile.write(f"{line}\n\n".encode())

        do_GET = do_POST = relay

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def unchanged(choice, request, step):
    pass


def replacing(at, text):
    """The text of each step for which `at(step)` holds."""

    def change(choice, request, step):
        if choice.get("text") and at(step):
            choice["text"] = text

    return change


def paced(seconds):
    """Each token leaves `seconds(request)` after the one before, which has to be slower than the server."""
    due = {}

    def change(choice, request, step):
        due[request] = due[request] + seconds(request) if step else time.monotonic()
        time.sleep(max(due[request] - time.monotonic(), 0))

    return change
