"""A real, private redis-server for tests: `with RedisServer() as server: ... server.url`."""

import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import redis


class RedisServer:
    """Listens on a Unix socket of its own, so that it can be stopped and started again at the same URL."""

    def __init__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="kvferry-redis-"))
        self._socket = self._folder / "socket"
        self._process = None
        self.url = f"unix://{self._socket}"
        self.client = redis.Redis.from_url(self.url)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self.client.close()
        shutil.rmtree(self._folder)

    def start(self):
        """Start empty, unless the test had Redis save a copy."""
        program = shutil.which("redis-server") or shutil.which("valkey-server")
        if not program:
            pytest.skip("Redis is not installed")
        options = ["--port", "0", "--unixsocket", self._socket, "--dir", self._folder, "--save", ""]
        self._process = subprocess.Popen([program, *options], stdout=subprocess.DEVNULL)
        while not self._answers():
            assert self._process.poll() is None, "redis-server exited"
            time.sleep(0.01)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def _answers(self):
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False
