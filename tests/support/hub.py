"""A model hub on loopback, with one model, and any others that it names."""

import hashlib
import json
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

MODEL = "owls/tiny"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        name = path.rpartition("/")[2]
        model, files = next((pair for pair in hub.others.items() if pair[0] in path), (MODEL, hub.files))
        with suppress(OSError):
            if hub.stalls_at in ("anything", name) and self.command == "GET":
                hub.stalled.set()
                self.rfile.read()  # until the other side hangs up
            elif hub.status != 200:
                self._reply(b"", hub.status)
            elif path in [
                f"/api/models/{model}{end}" for end in ("", "/revision/main", f"/revision/{hub.commit}")
            ]:
                siblings = [{"rfilename": name} for name in files]
                self._reply(json.dumps({"id": model, "sha": hub.commit, "siblings": siblings}).encode())
            elif path.startswith(f"/api/models/{model}/revision/"):
                self._reply(b"", 404, {"X-Error-Code": "RevisionNotFound"})
            elif path == f"/api/models/{model}/tree/{hub.commit}":
                tree = [
                    {"type": "file", "path": name, "size": len(data), "oid": _digest(data)}
                    for name, data in files.items()
                ]
                self._reply(json.dumps(tree).encode())
            elif path == f"/{model}/resolve/{hub.commit}/{name}" and name in files and name != hub.lost:
                data = files[name]
                self._reply(data, 200, {"X-Repo-Commit": hub.commit, "ETag": _digest(data)})
            else:
                self._reply(b"", 404, {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def _reply(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _digest(data):
    return hashlib.sha1(data).hexdigest()


def _contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@contextmanager
def mock_hub(folder, others=None):
    """Serves the folder as MODEL. A test may set `files`, `commit`, `status`, and `stalls_at` a file."""

    class Hub(ThreadingHTTPServer):
        request_queue_size = 64

    with Hub(("127.0.0.1", 0), _Handler) as hub:
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        hub.files, hub.commit = _contents(folder), "a" * 40
        hub.others = {name: _contents(own) for name, own in (others or {}).items()}
        hub.status, hub.stalls_at, hub.stalled, hub.requests = 200, None, threading.Event(), []
        hub.lost = None  # a file that is listed, but not given
        threading.Thread(target=hub.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def hub_environment(url, home):
    """The client reads these when it is imported, so they are for a process that has yet to do that."""
    return {
        "HF_ENDPOINT": url,
        "HF_HOME": str(home),
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DOWNLOAD_TIMEOUT": "600",
        "no_proxy": "127.0.0.1",
    }


def check_that_the_client_is_not_imported():
    assert "huggingface_hub.constants" not in sys.modules
