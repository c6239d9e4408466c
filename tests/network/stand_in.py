"""A server on loopback that answers as Hugging Face's hub does, and serves plain files too."""

import hashlib
import http.server
import io
import json
import re
from urllib.parse import unquote, urlsplit

import pyarrow
import pyarrow.parquet

_API = re.compile(
    r"/api/(?:datasets|models)/(\w+/\w+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?"
)
_FILE = re.compile(r"(?:/datasets)?/(\w+/\w+)/resolve/([^/]+)/(.+)")


def parquet(texts, **options):
    file = io.BytesIO()
    table = pyarrow.table({"text": texts, "id": list(range(len(texts)))})
    pyarrow.parquet.write_table(table, file, **options)
    return file.getvalue()


class StandIn(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs = {}, {}  # the files by name and commit; commits by name and ref
        self.moved = {}  # old names, and the names to which they are redirected
        self.requests, self.sent_bytes = [], 0
        self.refuse = lambda request: None  # or a status with which to answer that request
        self.plain = lambda request: None  # or the bytes of a file that is not the hub's

    def push(self, name, files, tag=None):
        """Returns the new commit. Each server has its own, as clients remember what they saw."""
        commit = hashlib.sha1(repr([self.url, name, len(self.commits)]).encode()).hexdigest()
        self.commits[name, commit] = files
        self.refs |= {(name, ref): commit for ref in ("main", tag, commit) if ref}
        return commit

    def handle_error(self, *_):
        """A client that has read enough hangs up."""


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, urlsplit(self.path).path
        form = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        server.requests.append(self.path)
        if status := server.refuse(self):
            return self._send(status, b"", {"Retry-After": 0})
        if (body := server.plain(self)) is not None:
            return self._send(200, body)
        for old, new in server.moved.items():
            if (place := re.sub(f"^(/api/models)?/{old}/", rf"\1/{new}/", self.path)) != self.path:
                return self._send(307, b"", {"Location": place})
        if api := _API.fullmatch(path):
            name, kind, revision, inside = api.groups("")
        elif file := _FILE.fullmatch(path):
            kind, (name, revision, inside) = "file", file.groups()
        else:
            return self._send(404, b"")
        if (name, "main") not in server.refs:
            return self._send(404, b"", {"X-Error-Code": "RepoNotFound"})
        if not (commit := server.refs.get((name, unquote(revision) or "main"))):
            return self._send(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files, inside = server.commits[name, commit], unquote(inside)
        entries = [
            {"type": "file", "path": key, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
            for key, body in files.items()
        ]
        if kind == "paths-info":
            return self._json([entry for entry in entries if entry["path"] in unquote(form)])
        if not kind or kind == "revision":
            siblings = [{"rfilename": key} for key in files]
            return self._json({"id": name, "sha": commit, "siblings": siblings})
        if kind == "tree" and not inside:
            return self._json(entries)
        if inside not in files:
            return self._send(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        body = files[inside]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._send(206, body[int(wanted[1]) : int(wanted[2]) + 1], headers)
        return self._send(200, body, headers)

    do_HEAD = do_POST = do_GET

    def _json(self, value):
        self._send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def _send(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.server.sent_bytes += len(body)
            self.wfile.write(body)

    def log_message(self, *_):
        pass
