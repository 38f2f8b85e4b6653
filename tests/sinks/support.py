import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def endpoint(status=200, *, hang=False):
    """A real server on loopback. Yields its host and port, and the (path, JSON body) of each request."""
    received, release = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            if hang:
                release.wait(120)
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *arguments: None
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}", received
        finally:
            release.set()
            server.shutdown()


class Loop:
    """The least that follows the trainer protocol."""

    def __init__(self):
        self.step, self.learning_rate, self.beta, self.stopped = 0, 0.1, 0.05, False

    def save(self, folder):
        (folder / "state").write_text(json.dumps([self.step, self.learning_rate, self.beta]))

    def load(self, folder):
        self.step, self.learning_rate, self.beta = json.loads((folder / "state").read_text())

    def stop(self):
        self.stopped = True

    def train(self, run, until, **metrics):
        while self.step < until and not self.stopped:
            self.step += 1
            run.end_step({"reward": 0.0, "tied_share": 1.0} | metrics)
