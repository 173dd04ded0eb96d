"""Runs the commands of the README's Kubernetes section as they are written: readme.py MODEL_FOLDER, inside the node.

The node has no route out, which takes two stand-ins. The image is already there under the README's name, so `docker`
does nothing. And `helm` is told of a hub mirror, which this process serves from the folder.
"""

import json
import re
import shutil
import subprocess
import sys
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from tests.cluster.client import MODEL
from tests.operator.kube import CHECKOUT

NODE_IP = "10.244.0.1"
COMMIT = "5eaf00d5" * 5


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        files = {file.name: file for file in self.server.folder.iterdir()}
        if path.startswith(f"/api/models/{MODEL}/tree/"):
            tree = [{"type": "file", "path": n, "size": f.stat().st_size, "oid": _oid(n)} for n, f in files.items()]
            self._send_json(tree)
        elif path.startswith(f"/api/models/{MODEL}"):
            self._send_json({"id": MODEL, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]})
        elif file := files.get(path.removeprefix(f"/{MODEL}/resolve/{COMMIT}/")):
            self._begin(file.stat().st_size, ETag=f'"{_oid(file.name)}"')
            if self.command == "GET":
                with file.open("rb") as source:
                    shutil.copyfileobj(source, self.wfile)
        else:
            self.send_error(404)

    do_HEAD = do_GET

    def _send_json(self, value):
        body = json.dumps(value).encode()
        self._begin(len(body))
        self.wfile.write(body)

    def _begin(self, size, **headers):
        self.send_response(200)
        for name, value in {"Content-Length": str(size), "X-Repo-Commit": COMMIT, **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


def _oid(name):
    return sha1(name.encode()).hexdigest()


def main(folder):
    mirror = ThreadingHTTPServer((NODE_IP, 0), Mirror)
    mirror.folder = Path(folder)
    threading.Thread(target=mirror.serve_forever, daemon=True).start()
    section = (CHECKOUT / "README.md").read_text().split("## On Kubernetes\n")[1].split("\n## ")[0]
    script = [
        "docker() { :; }",
        f'helm() {{ command helm "$@" --set hubEndpoint=http://{NODE_IP}:{mirror.server_port}; }}',
        "trap 'jobs -p | xargs -r kill' EXIT",
        *re.findall(r"```sh\n(.*?)```", section, re.DOTALL),
        "echo; kubectl get kvf,pods; kubectl get kvf/smol -o jsonpath='{.status.rollout.modelCommit}'",
    ]
    output = subprocess.run(["bash", "-ec", "\n".join(script)], cwd=CHECKOUT, stdout=subprocess.PIPE, text=True)
    print(output.stdout)
    assert output.returncode == 0 and '"chat.completion"' in output.stdout
    assert output.stdout.endswith(COMMIT), "status does not name the hub's commit"


if __name__ == "__main__":
    main(*sys.argv[1:])
