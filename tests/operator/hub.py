"""As much of a model hub as the operator asks for, on loopback."""

import functools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" * 6 + "0123"
ABSENT, SILENT = "org/absent", "org/silent"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        if SILENT in self.path:
            self.rfile.read()  # until the caller gives up
            return
        absent = ABSENT in self.path
        body = json.dumps({"error": "Repository not found"} if absent else {"id": "org/model", "sha": COMMIT}).encode()
        self.send_response(404 if absent else 200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header(*(("X-Error-Code", "RepoNotFound") if absent else ("X-Repo-Commit", COMMIT)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@functools.cache
def endpoint():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.socket.listen(512)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"
