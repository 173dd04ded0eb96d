"""Learns which transports UCX chose. NIXL does not say, but UCX logs a table at the first read over each."""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from kvferry_protocol.logs import log

_TABLE_CHARACTERS = 4096
_LARGE_READS = re.compile(r"remote memory read.*?\.\.inf *\|[^|]*\| *([^|]*?) *\|", re.DOTALL)
_COMPLAINT = re.compile(r"UCX +(?:WARN|ERROR|FATAL) +(.*)")


class UcxLog:
    def __init__(self) -> None:
        self.transports: list[str] = []
        self._file, self._offset = os.memfd_create("ucx"), 0
        self._libc = ctypes.CDLL(None)
        self._tail = ""  # a table may have been only half written when it was read

    @contextmanager
    def taking(self) -> Iterator[None]:
        """UCX must be loaded, and its agents made, inside this. A user who names a log file keeps it."""
        ours = {"UCX_PROTO_INFO": "y", "UCX_LOG_FILE": f"/proc/self/fd/{self._file}"}
        added = {} if "UCX_LOG_FILE" in os.environ else ours
        os.environ.update(added)
        try:
            yield
        finally:
            for name in added:
                del os.environ[name]  # a child's descriptor of that number would be another file
            self.follow()

    def follow(self) -> None:
        self._libc.fflush(None)  # UCX writes through C's buffered streams
        data = os.pread(self._file, os.fstat(self._file).st_size - self._offset, self._offset)
        self._offset += len(data)
        if not data:
            return
        news = data.decode(errors="replace")
        for complaint in _COMPLAINT.findall(news):
            log.warning("UCX: %s", complaint)
        text = self._tail + news
        self._tail = text[-_TABLE_CHARACTERS:]
        for transport in _LARGE_READS.findall(text):
            if transport not in self.transports:
                self.transports.append(transport)
                report = log.warning if "tcp" in transport else log.info
                report("this worker reads pages over %s", transport)


ucx_log = cache(UcxLog)  # UCX has one log for the whole process
