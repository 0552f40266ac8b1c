"""A server that misbehaves on request, to test our own client and process handling: scripted_server.py PORT MODE."""

import json
import os
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

port, mode = int(sys.argv[1]), sys.argv[2]

# A worker in a session of its own that ignores SIGTERM, which a signal to the process group would miss.
stubborn = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(600)"
worker = subprocess.Popen(
    [sys.executable, "-c", stubborn if mode == "stubborn" else "import time; time.sleep(600)"],
    stdin=-1,
    start_new_session=True,
)
print(f"pids {os.getpid()} {worker.pid}", flush=True)
print("WARNING [gpu.py:1] ImportError: harmless", flush=True)
if mode == "no-boot":
    sys.exit("ERROR 05-06 10:00:00 [core.py:9] ValueError: the first cause\nRuntimeError: its echo")
if mode == "no-dflash2":
    sys.exit("Value error, Model architectures ['DFlash2DraftModel'] are not supported for now.")
if mode == "never-ready":
    time.sleep(600)


asked = []


class Handler(BaseHTTPRequestHandler):
    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())

    def do_GET(self):
        self.answer(200, json.dumps({"data": [{"id": "scripted", "owned_by": mode}]}))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if request["prompt"] == [666]:
            print(
                "ERROR 05-06 10:00:00 [core.py:9] AssertionError: allocation from 'a.py:1:_decode_attention' requires",
                flush=True,
            )
            os._exit(1)
        if mode == "busy-once" and not asked:
            asked.append(True)
            self.send_response(503)
            self.send_header("Retry-After", "1")
            self.end_headers()
            return
        if mode.startswith("endless"):
            self.answer(200, "")
            text = " t1" if mode == "endless" else ""
            while not time.sleep(0.01):
                self.wfile.write(f"data: {json.dumps({'choices': [{'text': text}]})}\n\n".encode())
        if mode == "line-separator":
            self.answer(200, 'data: {"choices": [{"text": "a\u2028b\x85c"}]}\n\ndata: [DONE]\n\n')
            return
        if mode == "hang":
            time.sleep(600)
        if mode == "slow-prefill":
            time.sleep(3)
        if mode == "only-pings":
            self.answer(200, "")
            while not time.sleep(0.2):
                self.wfile.write(b": ping\n\n")
        event = "<html>" if mode == "garbled" else json.dumps({"choices": [{"text": f"t{request['prompt'][0]}"}]})
        self.answer(
            int(mode) if mode.isdigit() else 200, f"data: {event}\n\n" + "data: [DONE]\n\n" * (mode != "cut-off")
        )
        if mode == "dies-after":
            os._exit(1)


HTTPServer(("127.0.0.1", port), Handler).serve_forever()
