"""Stands between the operator and a test's own API server, to count its writes and to stall its connections."""

import contextlib
import re
import select
import socket
import socketserver
import ssl
import threading
from types import SimpleNamespace
from urllib.parse import urlsplit

import yaml

_WRITE = re.compile(rb"^(?:PATCH|POST|PUT|DELETE) (\S+) HTTP/1.1\r\n")


@contextlib.contextmanager
def relay(kube, most_writes=float("inf")):
    """Writes past `most_writes` are held for good. After `stall()`, open connections stay open but carry nothing."""
    cluster = yaml.safe_load(kube.kubeconfig.read_text())["clusters"][0]["cluster"]
    target, trust = urlsplit(cluster["server"]), ssl.create_default_context(cafile=cluster["certificate-authority"])
    flowing, closed, writes = set(), threading.Event(), []

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            flowing.add(self)
            with (
                contextlib.suppress(OSError),
                socket.create_connection((target.hostname, target.port)) as plain,
                trust.wrap_socket(plain, server_hostname=target.hostname) as upstream,
            ):
                other = {self.request: upstream, upstream: self.request}
                while source := select.select(list(other), [], [])[0][0]:
                    source.setblocking(False)  # TLS also sends records that hold no data.
                    try:
                        data = source.recv(65536)
                    except ssl.SSLWantReadError:
                        continue
                    finally:
                        source.setblocking(True)
                    if write := _WRITE.match(data):
                        writes.append(write[1].decode())
                    if self not in flowing or (write and len(writes) > most_writes):
                        closed.wait()
                    if closed.is_set() or not data:
                        return
                    other[source].sendall(data)

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 128

    with Server(("127.0.0.1", 0), Relay) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield SimpleNamespace(
                url=f"http://127.0.0.1:{server.server_address[1]}", writes=writes, stall=flowing.clear
            )
        finally:
            closed.set()
            server.shutdown()
