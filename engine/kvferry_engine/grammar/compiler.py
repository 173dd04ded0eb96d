"""Compiles one grammar, on the calling thread. Nothing is compiled in the worker that has not passed its trial."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from kvferry_engine.grammar import trial
from kvferry_engine.grammar.constraint import GrammarError, patiently
from kvferry_engine.grammar.forecast import Speller

if TYPE_CHECKING:
    import xgrammar

_DYING_SECONDS = 0.1  # a killed process closes its sockets a moment before it can be waited for
_RULE_CACHE_BYTES = 2**26  # xgrammar's own cache, through which grammars share the masks of equal rules
_RENEW_AFTER = 256  # grammars; that cache keeps a few kilobytes for each one for ever, whatever its limit


class _SilenceError(GrammarError):
    """A trial ended without a word."""


class Compiler:
    def __init__(self, tokenizer: Path, vocab_size: int, cpu_seconds: float) -> None:
        self._tokenizer = tokenizer
        self._command = [sys.executable, "-P", trial.__file__, str(tokenizer), str(vocab_size), str(cpu_seconds)]
        self._trials: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._trials_lock = threading.Lock()
        self._closed = False
        self._native: xgrammar.GrammarCompiler | None = None
        self._vocabulary: xgrammar.TokenizerInfo | None = None
        self._speller: Speller | None = None
        self._compiles = 0
        self._native_lock = threading.Lock()

    def compile(self, grammar: str) -> xgrammar.CompiledGrammar:
        if not self._tokenizer.is_file():
            raise GrammarError("structured output needs the model's tokenizer.json, which this worker does not have")
        native = self._native_compiler()
        try:
            tag = _answer(self._ask(grammar or "null"))
        except _SilenceError:
            if not self._trials_died():
                raise
            tag = _answer(self._ask(grammar or "null"))
        return patiently(lambda: native.compile_structural_tag(tag), trial.QUICK_SECONDS).result()

    def speller(self) -> Speller:
        """Only after a grammar has been compiled."""
        with self._native_lock:
            assert self._vocabulary is not None
            self._speller = self._speller or Speller(self._tokenizer, self._vocabulary.decoded_vocab)
            return self._speller

    def close(self) -> None:
        with self._trials_lock:
            self._closed = True
            self._stop_trials()

    def _native_compiler(self) -> xgrammar.GrammarCompiler:
        with self._native_lock:
            question = self._ask("") if self._vocabulary is None else None
            import xgrammar  # the first time, while the other process starts

            if question:
                self._vocabulary = xgrammar.TokenizerInfo.deserialize_json(_answer(question))
            assert self._vocabulary is not None
            if self._native is None or self._compiles % _RENEW_AFTER == 0:
                self._native = xgrammar.GrammarCompiler(
                    self._vocabulary, max_threads=1, cache_limit_bytes=_RULE_CACHE_BYTES
                )
            self._compiles += 1
            return self._native

    def _ask(self, question: str) -> socket.socket:
        ours, theirs = socket.socketpair()
        with contextlib.suppress(OSError):  # there is then no answer, which says the same
            with theirs, self._trials_lock:
                if not self._closed:
                    socket.send_fds(self._running_trials(), [b"?"], [theirs.fileno()])
            ours.sendall(question.encode())
            ours.shutdown(socket.SHUT_WR)
        return ours

    def _running_trials(self) -> socket.socket:
        if self._trials is None or self._trials[0].poll() is not None:
            self._stop_trials()
            ours, theirs = socket.socketpair()
            with theirs:
                self._trials = subprocess.Popen(self._command, stdin=theirs.fileno(), process_group=0), ours
        return self._trials[1]

    def _trials_died(self) -> bool:
        """Whether the process that forks the trials has gone, which no grammar can cause."""
        with self._trials_lock:
            try:
                if self._trials:
                    self._trials[0].wait(_DYING_SECONDS)
            except subprocess.TimeoutExpired:
                return False
            self._stop_trials()
            return True

    def _stop_trials(self) -> None:
        if self._trials is not None:
            (process, questions), self._trials = self._trials, None
            with contextlib.suppress(ProcessLookupError):  # its forks may outlive it
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            questions.close()


def _answer(question: socket.socket) -> str:
    answer = b""
    with question, question.makefile("rb") as reader, contextlib.suppress(OSError):
        answer = reader.read()
    if not answer.endswith(b"\n"):
        raise _SilenceError("the compiler stopped on this grammar, which may be too large or too deep; simplify it")
    if answer.startswith(b"-"):
        raise GrammarError(answer[1:-1].decode())
    return answer[1:-1].decode()
