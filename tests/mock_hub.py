"""A mock of the hub on loopback."""

import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        listing = re.fullmatch(r"/api/models/([^/]+/[^/?]+)(?:/revision/([^?]+))?\??", self.path)
        repo, revision, *file = (
            listing or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", self.path)
        ).groups()
        if repo not in self.server.repos:
            self.answer(404, "RepoNotFound")
        elif revision not in (None, "main", COMMIT):
            self.answer(404, "RevisionNotFound")
        elif listing:
            siblings = [{"rfilename": name} for name in self.server.repos[repo]]
            info = {"id": repo, "sha": COMMIT, "siblings": siblings}
            self.answer(200, body=json.dumps(info).encode())
        elif repo == "own/gated" and self.headers["Authorization"] != "Bearer made-up":
            self.answer(401, "GatedRepo")
        else:
            self.answer(200, body=self.server.repos[repo][file[0]])

    do_HEAD = do_GET

    def answer(self, status, error=None, body=b""):
        self.send_response(status)
        if error:
            self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(repos):
    """`repos` holds the bytes of each file of each repository."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repos, server.requests = repos, []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def environment(server, folder):
    """For a process that downloads from `server`, and keeps both its caches in `folder`."""
    inherited = (name for name in os.environ if not name.startswith(("HF_", "HUGGINGFACE_")))
    return {name: os.environ[name] for name in inherited} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(folder / "hf"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "CITRIC_CACHE": str(folder / "citric"),
    }
