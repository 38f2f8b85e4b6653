"""A stand-in for a W&B server on loopback. It answers the queries that the real client makes to read one run."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "a1b2c3d4" * 5
RUN = "team/project/k3x9q2ab"


class WandbServer(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.state = "running"
        self.config = {}
        self.history = []
        self.console = []
        self.files = {}
        self.downloads = []
        self.failure = None  # a status and a text, in place of every answer
        self.answers = threading.Event()
        self.answers.set()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def data(self, query, variables):
        if "viewer" in query:
            return {"viewer": {"id": "1", "entity": "team", "username": "someone", "email": ""}}
        if "serverInfo" in query:
            return {"serverInfo": {"features": []}}
        if RUN.rpartition("/")[2] not in variables.values():
            return {"project": {"run": None}}
        return {"project": {"run": self._run(query, variables)}}

    def _run(self, query, variables):
        if "parquetHistory" in query:
            return {
                "parquetHistory": {"parquetUrls": [], "liveData": [{"_step": row["_step"]} for row in self.history]}
            }
        if re.search(r"\bhistory\(", query):
            rows = [row for row in self.history if variables["minStep"] <= row["_step"] < variables["maxStep"]]
            return {"history": list(map(json.dumps, rows))}
        if "logLines" in query:
            lines = [{"node": {"number": number, "line": line}} for number, line in enumerate(self.console)]
            return {"logLineCount": len(lines), "logLines": {"edges": lines, "pageInfo": {"hasNextPage": False}}}
        if "files(" in query:
            edges = [{"node": self._file(name), "cursor": name} for name in self.files]
            return {"fileCount": len(edges), "files": {"edges": edges, "pageInfo": {"hasNextPage": False}}}
        return {
            "id": "1",
            "projectId": "1",
            "name": RUN.rpartition("/")[2],
            "displayName": "brisk-river-7",
            "state": self.state,
            "config": json.dumps({name: {"value": value} for name, value in self.config.items()}),
            "summaryMetrics": "{}",
            "systemMetrics": "{}",
            "sweepName": None,
            "historyKeys": {"lastStep": self.history[-1]["_step"]} if self.history else None,
        }

    def _file(self, name):
        url = f"{self.url}/{name}"
        return {"id": name, "name": name, "url": url, "directUrl": url, "sizeBytes": len(self.files[name])}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.answers.wait()
        if self.server.failure:
            status, text = self.server.failure
            self._send(status, json.dumps({"errors": [{"message": text}]}))
        elif self.path == "/graphql":
            request = json.loads(body)
            self._send(200, json.dumps({"data": self.server.data(request["query"], request.get("variables") or {})}))
        else:
            self._send(404, "{}")

    def do_GET(self):
        name = self.path.removeprefix("/")
        self.server.downloads.append(name)
        self._send(200, self.server.files[name])

    def _send(self, status, text):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
