"""A stand-in for `vllm serve` with a real model that can only count, so that every other case asks the control.

With --slow-when-quantized, the server with a quantized cache also sets off each alarm for speed.
With --gives-up-graphs=MODE, it says that it has, and is slower for it, like the patched vLLM under speculation.
With --needs-full-graphs, it does not boot when it is told to do without them.
"""

import json
import re
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

given = " ".join(sys.argv)
context = int(re.search(r"--max-model-len[ =](\d+)", given)[1])
quantized = "--kv-cache-dtype" in given
gives_up_graphs = quantized and re.search(r"--gives-up-graphs[ =](\w+)", given)
seconds = 0.05  # for decoding a count
if gives_up_graphs:
    warning = Path(__file__).with_name("gives-up-graphs.txt").read_text()
    print(warning.replace("=PIECEWISE", f"={gives_up_graphs[1]}"), flush=True)
told_to_give_up_graphs = re.search(r"cudagraph_mode\W+(PIECEWISE|NONE)", given)
if told_to_give_up_graphs and "--needs-full-graphs" in given:
    sys.exit("RuntimeError: this server needs full graphs")
if gives_up_graphs or told_to_give_up_graphs:
    seconds *= 4
if quantized and "--slow-when-quantized" in given:
    seconds *= 6


def answer_to(prompt, count):
    counted = re.search(r"She counted:.* (\d+),$", str(prompt))
    return [f" {int(counted[1]) + 1 + step}," if counted else f" word{step}" for step in range(count)]


class Handler(BaseHTTPRequestHandler):
    def start(self, status=200):
        self.send_response(status)
        self.end_headers()

    def send(self, text):
        self.wfile.write(text.encode())

    def do_GET(self):
        self.start()
        self.send(json.dumps({"data": [{"id": "weak", "max_model_len": context}]}))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = request.get("prompt", "")
        self.start(400 if isinstance(prompt, list) and len(prompt) > context else 200)
        if self.path in ("/tokenize", "/detokenize"):
            self.send(json.dumps({"tokens": [len(word) for word in prompt.split()], "prompt": "word"}))
            return
        if forced := request.get("logit_bias"):
            odds = {"token_id:0": -0.6 if quantized else -0.5, "token_id:1": -1.5}
            steps = {"tokens": [f"token_id:{token}" for token in forced] * 2, "top_logprobs": [odds, odds]}
            self.send(json.dumps({"choices": [{"logprobs": steps}]}))
            return
        words = answer_to(prompt, request["max_tokens"])
        if not request.get("stream"):
            self.send(json.dumps({"choices": [{"message": {"content": "".join(words)}, "finish_reason": "stop"}]}))
            return
        for part in filter(None, [words[:1], words[1:]]):
            odds = [{word: -0.6 if quantized else -0.5} for word in part]
            choice = {"text": "".join(part), "delta": {"content": "".join(part)}, "logprobs": {"top_logprobs": odds}}
            self.send(f"data: {json.dumps({'choices': [choice], 'usage': {'completion_tokens': len(words)}})}\n\n")
            time.sleep(seconds if "She counted" in prompt and part == words[:1] else 0)
        self.send("data: [DONE]\n\n")

    def log_message(self, *_):
        pass


ThreadingHTTPServer(("127.0.0.1", int(sys.argv[-1])), Handler).serve_forever()
