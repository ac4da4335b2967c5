"""A Hugging Face Hub on loopback, with as much of its API as the real clients need."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "0123456789" * 4
_FILE = re.compile(r"/(?:datasets/)?(org/[^/]+)/resolve/[^/]+/(.+)")
_API = re.compile(r"/api/(?:datasets|models)/(org/[^/]+)(?:/(revision|tree)/[^/]+/?(.*))?")


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # This maps each name to its files' contents by path.
        self.failing, self.gated = set(), set()
        self.explains_errors = True  # A mirror may lose the header that says what is missing.
        self.downloads = []
        self.private, self.token = set(), "hf_writer"


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if path == "/api/whoami-v2":
            return self._json({"name": "org"}) if self._is_logged_in() else self._send(401)
        match = _FILE.fullmatch(path) or _API.fullmatch(path)
        if not match or (files := self.server.repositories.get(match[1])) is None:
            return self._refuse(404, "RepoNotFound")
        if match.re is _FILE:
            return self._file(files, *match.groups())
        if match[2] == "tree":
            return self._tree(files, match[3])
        siblings = [{"rfilename": name} for name in files]
        private = match[1] in self.server.private
        return self._json({"id": match[1], "sha": COMMIT, "siblings": siblings, "private": private})

    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if not self._is_logged_in():
            return self._send(401)
        if self.path == "/api/repos/create":
            name = "{organization}/{name}".format(**(asked := json.loads(body)))
            if name not in hub.repositories and (
                asked.get("private") or asked.get("visibility") == "private"
            ):
                hub.private.add(name)
            hub.repositories.setdefault(name, {})
            return self._json({"url": f"{hub.url}/{name}"})
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            return self._json(
                {"files": [f | {"uploadMode": "regular", "shouldIgnore": False} for f in files]}
            )
        if commit := re.match("/api/models/(.+)/commit/", self.path):
            files = hub.repositories[commit[1]]
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            return self._json(
                {"commitUrl": f"{hub.url}/{commit[1]}/commit/{COMMIT}", "commitOid": COMMIT}
            )
        return self._json({})  # The card's metadata is accepted.

    def _is_logged_in(self):
        return self.headers.get("Authorization") == f"Bearer {self.server.token}"

    def _file(self, files, repository, name):
        if repository in self.server.gated:
            return self._refuse(403, "GatedRepo")
        if name not in files:
            return self._refuse(404, "EntryNotFound")
        if name in self.server.failing:
            return self._send(502)
        content, headers = files[name], {"ETag": f'"{_oid(files[name])}"', "X-Repo-Commit": COMMIT}
        if self.command == "GET":
            self.server.downloads.append(name)
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._send(206, content[int(part[1]) : int(part[2]) + 1], headers)
        return self._send(200, content, headers)

    def _tree(self, files, folder):
        prefix, entries = f"{folder}/".lstrip("/"), {}
        for name in (name for name in files if name.startswith(prefix)):
            first, deeper, _ = name.removeprefix(prefix).partition("/")
            if deeper:
                entries[prefix + first] = {"type": "directory", "oid": COMMIT}
            if not deeper or "recursive=true" in self.path.lower():
                entries[name] = {"type": "file", "oid": _oid(files[name]), "size": len(files[name])}
        if not entries:
            return self._refuse(404, "EntryNotFound")
        return self._json([{"path": path, **entry} for path, entry in entries.items()])

    def _json(self, value):
        self._send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def _refuse(self, status, code):
        headers = {"X-Error-Code": code, "X-Repo-Commit": COMMIT}
        self._send(status, headers=headers if self.server.explains_errors else {})

    def _send(self, status, content=b"", headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)


def _oid(content):
    return hashlib.sha1(content).hexdigest()
