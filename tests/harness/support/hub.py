"""A small Hugging Face hub on loopback. Point HF_ENDPOINT at `hub.url`."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_ROUTES = {
    "tree": re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)/tree/(?P<revision>[^/]+)"),
    "info": re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)(/revision/(?P<revision>.+))?"),
    "file": re.compile(r"/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)"),
}


def safetensors(size=64, fill=b"w"):
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    return len(header).to_bytes(8, "little") + header + fill * size


def checkpoint_files(fill=b"w"):
    """A checkpoint in two shards."""
    shards = {f"model-0000{n}-of-00002.safetensors": safetensors(64 * n, fill) for n in (1, 2)}
    index = {"weight_map": {f"layer{n}": name for n, name in enumerate(shards)}}
    return {
        "config.json": b'{"model_type": "tiny"}',
        "tokenizer.json": b'{"version": "1.0"}',
        "model.safetensors.index.json": json.dumps(index).encode(),
        **shards,
    }


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.gated = set()
        self.claimed_size = None
        """The size that listings give for every file, in place of the true one."""
        self.names_only = False
        """As some mirrors are: only the tree has sizes and hashes."""
        self.requests = []
        self.downloads = []
        self.stall_on = None
        """A file that stops half way, until `resume` is set."""
        self.stalled = threading.Event()
        self.resume = threading.Event()

    def publish(self, repo, files, branch="main"):
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.repos.setdefault(repo, {}).update({commit: (commit, files), branch: (commit, files)})
        return commit


@contextmanager
def serve_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.resume.set()
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        matches = ((route, match) for route, pattern in _ROUTES.items() if (match := pattern.fullmatch(path)))
        route, match = next(matches, (None, None))
        if not match or match["repo"] not in hub.repos:
            return self._send(b"", 401, {"X-Error-Code": "RepoNotFound"})
        if not (found := hub.repos[match["repo"]].get(match["revision"] or "main")):
            return self._send(b"", 404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = found
        sizes = {name: hub.claimed_size or len(body) for name, body in files.items()}
        if route == "info":
            siblings = [
                {"rfilename": n, "size": sizes[n], **_hashes(n, files[n], "blobId", "sha256")} for n in files
            ]
            if hub.names_only:
                siblings = [{"rfilename": name} for name in files]
            return self._send(json.dumps({"id": match["repo"], "sha": commit, "siblings": siblings}).encode())
        if route == "tree":
            tree = [
                {"type": "file", "path": n, "size": sizes[n], **_hashes(n, files[n], "oid", "oid")}
                for n in files
            ]
            return self._send(json.dumps(tree).encode())
        if match["repo"] in hub.gated:
            return self._send(b"", 403, {"X-Error-Code": "GatedRepo"})
        body = files[match["name"]]
        if self.command == "GET":
            hub.downloads.append(match["name"])
        headers = {"X-Repo-Commit": commit, "ETag": f'"{etag(match["name"], body)}"'}
        return self._send(body, 200, headers, stall=match["name"] == hub.stall_on)

    do_HEAD = do_GET

    def _send(self, body, status=200, headers=None, stall=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        with suppress(ConnectionError):
            self.wfile.write(body[: len(body) // 2])
            if stall:
                self.server.stalled.set()
                self.server.resume.wait(120)
            self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *args):
        pass


def etag(name, body):
    return (hashlib.sha256 if name.endswith(".safetensors") else hashlib.sha1)(body).hexdigest()


def _hashes(name, body, git_key, lfs_key):
    """For a file in LFS, git's hash is that of the pointer."""
    if not name.endswith(".safetensors"):
        return {git_key: etag(name, body)}
    lfs = {lfs_key: etag(name, body), "size": len(body), "pointerSize": 130}
    return {git_key: etag("pointer", lfs[lfs_key].encode()), "lfs": lfs}
