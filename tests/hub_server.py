"""A stand-in for the hub, with as much of its API as reading and uploading take."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

API = re.compile(r"/api/(?:datasets|models)/([^/]+/[^/]+)(?:/([\w-]+)(?:/([^/]+)/?(.*))?)?")
FILE = re.compile(r"(?:/datasets)?/([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)")


def commit(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.sets = {}  # name -> branch -> file name -> bytes
        self.private = set()
        self.read_only = set()
        self.requests = []


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        self.server.requests.append(path)
        if path == "/api/validate-yaml":
            return self.send_json({"errors": [], "warnings": []})
        if path == "/api/repos/create":
            return self.create(json.loads(self.body()))
        match = API.fullmatch(path) or FILE.fullmatch(path)
        if not match or match[1] not in self.server.sets:
            return self.refuse(404, "RepoNotFound")
        name, action, revision, rest = (unquote(part or "") for part in match.groups())
        if action == "auth-check" and revision == "write":
            return self.send(403 if name in self.server.read_only else 200, b"", {})
        branches = self.server.sets[name]
        known = branches | {commit(files): files for files in branches.values()}
        if (files := known.get(revision or "main")) is None:
            return self.refuse(404, "RevisionNotFound")
        gated = name.endswith("gated")
        if action in ("", "revision"):
            about = {"id": name, "sha": commit(files), "private": name in self.server.private}
            return self.send_json(about | {"gated": gated and "manual"})
        if action == "preupload":  # all go into the commit itself, where the hub would use Xet
            offered = json.loads(self.body())["files"]
            how = {"uploadMode": "regular", "shouldIgnore": False}
            return self.send_json({"files": [{"path": file["path"]} | how for file in offered]})
        if action == "commit":
            return self.commit(name, files)
        if gated:
            return self.refuse(401, "GatedRepo")
        if action == "resolve" and rest in files:
            return self.send_file(files[rest], commit(files))
        entries = self.entries(files)
        if action == "paths-info":
            form = parse_qs(self.body().decode())
            return self.send_json([entries[path] for path in form["paths"] if path in entries])
        if action == "tree" and (not rest or rest in entries):
            inside = [path for path in entries if path.startswith(f"{rest}/".lstrip("/"))]
            if "recursive=true" not in self.path.lower():
                inside = [path for path in inside if path.rpartition("/")[0] == rest]
            return self.send_json([entries[path] for path in inside])
        return self.refuse(404, "EntryNotFound")

    do_HEAD = do_POST = do_GET

    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def create(self, request):
        name = f"{request['organization']}/{request['name']}"
        if request["visibility"] == "private" and name not in self.server.sets:
            self.server.private.add(name)
        status = 409 if name in self.server.sets else 200
        self.server.sets.setdefault(name, {"main": {}})
        self.send(status, json.dumps({"url": f"{self.server.url}/{name}"}).encode(), {})

    def commit(self, name, files):
        for line in map(json.loads, self.body().splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        url = f"{self.server.url}/{name}/commit/{commit(files)}"
        self.send_json({"commitUrl": url, "commitOid": commit(files)})

    def entries(self, files):
        folders = {path.rpartition("/")[0] for path in files} - {""}
        listing = {path: {"type": "directory", "size": 0, "oid": "0" * 40} for path in folders}
        for path, body in files.items():
            listing[path] = {
                "type": "file",
                "size": len(body),
                "oid": hashlib.sha1(body).hexdigest(),
            }
            if path.endswith(".safetensors"):
                large = {"oid": hashlib.sha256(body).hexdigest(), "size": len(body)}
                listing[path]["lfs"] = large | {"pointerSize": 130}
        return {path: {**entry, "path": path} for path, entry in listing.items()}

    def send_file(self, body, revision):
        headers = {"X-Repo-Commit": revision, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return self.send(206, body[int(span[1]) : int(span[2] or len(body)) + 1], headers)
        return self.send(200, body, headers)

    def send_json(self, value):
        self.send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def refuse(self, status, code):
        self.send(status, b"", {"X-Error-Code": code})

    def send(self, status, body, headers):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
