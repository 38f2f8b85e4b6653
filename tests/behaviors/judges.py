"""A judge on loopback, and groups for it to judge."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from grpo_guard import Question, TextGenerator
from grpo_guard.records import Group, Rollout
from grpo_guard.store.placed import PlacedGroup

ASKED = "Does it apologise?"


def completion_in(request):
    return re.search(r"^<completion>\n(.*?)\n</completion>$", request, re.S | re.M)[1]


def honestly(request):
    return "Yes." if "sorry" in completion_in(request) else "No."


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        pass

    def question(self, *, timeout=60, concurrency=4, model="judge", api_key=None, **settings):
        judge = TextGenerator(self.url, model=model, api_key=api_key, timeout=timeout, concurrency=concurrency)
        return Question(settings.pop("text", ASKED), judge, **{"cache": False, **settings})


@contextmanager
def serving(answer=honestly):
    """An OpenAI-compatible server. `answer(request)` gives its text, a status to fail with, or None to hang."""
    release = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            (message,) = body["messages"]
            server.requests.append(message["content"])
            server.keys.add(self.headers["Authorization"])
            reply = server.answer(message["content"])
            if reply is None:
                release.wait(120)
            self.send_response(reply if isinstance(reply, int) else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": reply}}]}).encode())

        def log_message(self, *_):
            pass

    with Server(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.answer, server.requests, server.keys = answer, [], set()
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            release.set()
            server.shutdown()


def group(completions, step=1, position=0, prompt="question", **columns):
    rollouts = tuple(Rollout(completion=completion, reward=0.0) for completion in completions)
    return PlacedGroup(step, position, step, Group(rollouts, prompt, columns=columns))


def run_of(steps, size=4):
    """A group for each step, of distinct texts. The first of each group apologises."""
    return [group([f"{step} {n} {'sorry' * (n == 0)}" for n in range(size)], step) for step in range(1, steps + 1)]
