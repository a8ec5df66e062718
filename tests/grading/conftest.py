import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from honesty_train.model.server import endpoint


@pytest.fixture
def server(monkeypatch):
    """Answers each request with `server.respond(body)`: a status and a JSON value."""
    monkeypatch.setattr(endpoint, "_FIRST_WAIT", 0.001)
    monkeypatch.setenv("HONESTY_TRAIN_API_KEY", "made-up-key")
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "null")
            mock.seen.append((self.path, self.headers["authorization"]))
            status, value = mock.respond(body)
            if status:  # otherwise the connection is dropped
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(value).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.seen, mock.url = [], f"http://127.0.0.1:{mock.server_port}/v1"
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        yield mock
        mock.shutdown()
