"""A loopback server with vLLM's manners, and switches for other servers' faults.

As a program: PORT FOLDER RECORD [NAME=ADAPTER [sglang | unapplied]].
"""

import json
import os
import random
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, entries = self.server, [{"id": self.server.name}]
        if server.adapter:
            entries.append({"id": server.adapter, "parent": server.name})
        self.send(200, {"data": [entry | {"owned_by": server.owner} for entry in entries]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.keys.add(self.headers["authorization"])
        self.send(*(self.server.fault(body) or (200, self.server.complete(body))), body.get("stream"))

    def send(self, status, value, streamed=False):
        if status:  # otherwise the connection is dropped
            self.send_response(status)
            self.end_headers()
            self.wfile.write((f"data: {json.dumps(value)}\n\n" if streamed else json.dumps(value)).encode())

    def log_message(self, *_):
        pass


class Scripted(ThreadingHTTPServer):
    """Replies come from `model`, a LocalModel, or else are made up from the prompt and the seed."""

    request_queue_size = 256
    owner = "somebody"
    adapter = None  # the name that it lists one by
    applied_as = None  # the name in a request for which it applies that

    def __init__(self, name, model=None, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.name, self.model, self.url = name, model, f"http://127.0.0.1:{self.server_port}/v1"
        self.ignored = set()  # fields of a request
        self.fault = lambda body: None  # or a status and a value to send instead
        self.encode = None
        self.answered, self.keys, self.one_at_a_time = [], set(), threading.Lock()

    def complete(self, body):
        self.answered.append(body)
        body = {key: value for key, value in body.items() if key not in self.ignored}
        ids = self.encode(body["prompt"]) if isinstance(body["prompt"], str) else body["prompt"]
        with self.one_at_a_time:
            drawn = self.real(ids, body) if self.model else self.made_up(ids, body)
        choices = [
            {"text": text, "finish_reason": "stop", "logprobs": {"token_logprobs": logprobs}}
            for text, logprobs in drawn
        ]
        if "logprobs" not in body:
            choices = [choice | {"logprobs": None} for choice in choices]
        return {"model": self.name, "choices": choices, "usage": {"prompt_tokens": len(ids)}}

    def made_up(self, ids, body):
        samples = body.get("temperature") and body.get("top_k") != 1 and body.get("top_p", 1) > 0.01
        seeds = [(body.get("seed", 0) + index) * bool(samples) for index in range(body.get("n", 1))]
        ids = ["adapted", *ids] if body["model"] == self.applied_as else ids
        return [(f"word{random.Random(f'{ids}{seed}').randrange(1000)}", [-0.5, -0.25]) for seed in seeds]

    def real(self, ids, body):
        from honesty_train.recipe.schema import SampleSettings

        if body.get("echo"):
            return [("", [None, *self.model.logprobs([(ids[:1], ids[1:])])[0].tolist(), -1.0])]
        settings = SampleSettings(
            n=body.get("n", 1), temperature=body["temperature"], max_new_tokens=body["max_tokens"]
        )
        [samples] = self.model.generate([ids], [""], settings, body.get("seed", 0))
        return [(reply.text, [reply.logprob]) for reply in samples.replies for _ in range(reply.count)]


if __name__ == "__main__":
    port, folder, record, *adapter = sys.argv[1:]
    print("started with", os.environ.get("HONESTY_TRAIN_API_KEY"), flush=True)
    with open(record, "a") as file:
        print(json.dumps({"folder": folder, "files": os.listdir(folder), "adapter": adapter}), file=file)
    server = Scripted(folder, port=int(port))
    if adapter:
        server.adapter = server.applied_as = adapter[0].partition("=")[0]
    if "sglang" in adapter:
        server.owner, server.applied_as = "sglang", f"{folder}:{server.adapter}"
    if "unapplied" in adapter:
        server.applied_as = None
    server.serve_forever()
