"""A model hub on the loopback interface, with a second server that stands for its content network."""

import hashlib
import json
import threading
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

REPOSITORY = "org/model"

Request = namedtuple("Request", "server method name range authorization")


def is_large(name):
    return name.endswith((".safetensors", ".gguf"))


def checksum(name, data):
    if is_large(name):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class MockHub:
    def __init__(self, tls=None):
        self.files = {}
        self.requests = []
        self.commit = "c" * 40
        self.token = None  # that the repository demands
        self.etags = {}  # announced in place of the true ones
        self.honours_range = True
        self.alter = lambda name, body: body  # may damage, shorten or delay a download
        self.content_status = None  # answered in place of a download
        self.busy = lambda request: None  # may give a Retry-After, to be answered with a 429
        self.servers = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
        for server, role in zip(self.servers, ("hub", "cdn"), strict=True):
            server.hub, server.role = self, role
            if tls:
                server.socket = tls.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.url, self.cdn_url = (f"http{'s' if tls else ''}://127.0.0.1:{s.server_port}" for s in self.servers)

    def close(self):
        for server in self.servers:
            server.shutdown()
            server.server_close()

    def downloads(self):
        """The requests that were answered with a file's contents."""
        return [r for r in self.requests if r.method == "GET" and r.server == ("cdn" if is_large(r.name) else "file")]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, headers=None, body=b"", length=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body) if length is None else length, **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server.hub, unquote(self.path.partition("?")[0])
        name = path.partition(f"/{hub.commit}/")[2] or path.partition("/resolve/main/")[2]
        server = "file" if path.startswith("/api/resolve-cache/") else self.server.role
        hub.requests.append(Request(server, self.command, name, self.headers["Range"], self.headers["Authorization"]))
        if (pause := hub.busy(hub.requests[-1])) is not None:
            self.reply(429, {"Retry-After": pause}, b"Slow down")
        elif server != "cdn" and hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.reply(401, {"X-Error-Code": "GatedRepo"})
        elif path == f"/api/models/{REPOSITORY}/revision/main":
            listing = {"id": REPOSITORY, "sha": hub.commit, "siblings": [{"rfilename": file} for file in hub.files]}
            self.reply(200, body=json.dumps(listing).encode())
        elif name not in hub.files:
            self.reply(401, {"X-Error-Code": "RepoNotFound"})
        else:
            self.serve_file(hub, server, name)

    do_HEAD = do_GET

    def serve_file(self, hub, server, name):
        data = hub.files[name]
        etag = f'"{hub.etags.get(name, checksum(name, data))}"'
        headers = {"X-Repo-Commit": hub.commit}
        if server == "hub" and is_large(name):
            headers |= {"Location": hub.cdn_url + self.path, "X-Linked-Etag": etag, "X-Linked-Size": len(data)}
            self.reply(302, headers, b"Found")
        elif server == "hub":
            self.reply(307, headers | {"Location": f"/api/resolve-cache{self.path}"}, b"Redirecting")
        elif self.command == "GET" and hub.content_status:
            self.reply(hub.content_status, body=b"an error page")
        else:
            start = int(self.headers["Range"][6:-1]) if self.headers["Range"] and hub.honours_range else 0
            headers["ETag"] = '"of the content network"' if server == "cdn" else etag
            if start:
                headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
            body = hub.alter(name, data[start:]) if self.command == "GET" else b""
            self.reply(206 if start else 200, headers, body, max(len(body), len(data) - start))
