"""The program that tries a grammar before a worker compiles it: `trial.py TOKENIZER VOCAB_SIZE CPU_SECONDS`.

A native compile cannot be interrupted and may crash, so each is first run in a fork of this process, under limits.
Standard input is a socket, over which the worker passes one more socket for each question:

    a format's JSON  ->  "+" and the structural tag to compile, or "-" and why the grammar is refused
    nothing          ->  "+" and the vocabulary, as xgrammar serializes it

The compiled grammar is not sent, since serializing it takes far longer than compiling it again. The program ends with
its forks when the worker does. It imports neither torch nor kvferry, so that it starts in a fraction of a second.
"""

from __future__ import annotations

import importlib.util
import json
import os
import re
import resource
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any, NoReturn

CPU_SECONDS = 10.0
WALL_SECONDS = 30.0
MEMORY_BYTES = 2**29
COMPILED_BYTES = 2**26
STACK_BYTES = 2**20  # less than any thread has, so that what fits here fits in the worker
QUICK_SECONDS = 0.25  # a compile that takes more gives way to the model
NICENESS = 10

_BYTE_FALLBACK, _BYTE_LEVEL = 1, 2  # xgrammar's vocabulary types

# One automaton that knows what may follow it. xgrammar's own bound on whitespace makes a grammar 50 times larger.
_BLANK = r"""
blank ::= Regex("[ \\n\\r\\t]{0,32}") (=after_blank)
after_blank ::= ["{}\[\],:0-9\-] | "true" | "false" | "null"
"""
_AT_LEAST = re.compile(r'\("\\"" (\S+\{\d+, -1\}) "\\""\)')


def _bindings() -> Any:
    """xgrammar's native classes, without the seconds that its package spends importing torch and transformers."""
    spec = importlib.util.find_spec("xgrammar")
    assert spec is not None
    sys.modules.update({"torch": None, "numpy": None, "xgrammar": importlib.util.module_from_spec(spec)})  # type: ignore[dict-item]
    importlib.import_module("xgrammar.load_binding")
    return importlib.import_module("xgrammar.tvm_ffi_binding._ffi_api")


def _vocabulary(native: Any, path: Path, size: int) -> Any:
    tokenizer = json.loads(path.read_bytes())
    pieces = tokenizer["model"]["vocab"]
    ids = pieces if isinstance(pieces, dict) else {piece: token for token, (piece, _) in enumerate(pieces)}
    spellings: dict[int, str | bytes] = {token: piece for piece, token in ids.items()}
    for added in tokenizer.get("added_tokens", ()):
        # Answers are decoded without special tokens. No text has this byte, so a format can only name them by id.
        spellings[added["id"]] = b"\xff" if added["special"] else added["content"]
    kind = _BYTE_LEVEL if '"ByteLevel"' in json.dumps(tokenizer["decoder"]) else _BYTE_FALLBACK
    # An id that the tokenizer lacks is spelled with nothing, which xgrammar never allows.
    return native.TokenizerInfo([spellings.get(token, "") for token in range(size)], kind, size, [], False)


def _mended(native: Any, format: Any) -> Any:
    """`format` with each JSON Schema and regex turned into EBNF, in which what xgrammar gets wrong can be put right."""
    if isinstance(format, list):
        return [_mended(native, item) for item in format]
    if not isinstance(format, dict):
        return format
    if format.get("type") == "regex" and format["pattern"].isascii():
        # An automaton is never ambiguous. As xgrammar does in schemas, a regex that is not ASCII stays rules.
        native.Grammar.from_regex(format["pattern"], False)  # refuses what the automaton would ignore
        return {"type": "grammar", "grammar": f"root ::= Regex({json.dumps(format['pattern'])})"}
    if format.get("type") != "json_schema":
        return {name: _mended(native, value) for name, value in format.items()}
    schema = json.dumps(format["json_schema"], ensure_ascii=False)
    ebnf = str(native.Grammar.from_json_schema(schema, True, None, None, True, None, False, False).to_string())
    # xgrammar prints "ße" as \xdfe, which it reads back as one character.
    ebnf = re.sub(r"\\(?:x([0-9a-f]{2})|.)", lambda found: rf"\u00{found[1]}" if found[1] else found[0], ebnf)
    # None of these can be found inside a literal, where EBNF doubles the backslashes of JSON.
    ebnf = ebnf.replace(r"[ \n\r\t]*", "blank")
    # A string of bounded length took raw control characters, and surrogates, each of which is decoded as three U+FFFD.
    ebnf = ebnf.replace(r"[^\"\\\r\n]", r"[^\0-\u001f\"\\\ud800-\udfff]")
    ebnf = _AT_LEAST.sub(r'\g<0> | ("\\"" \1 "\\\\" basic_escape basic_string_sub)', ebnf)  # and no escapes
    return {"type": "grammar", "grammar": ebnf + _BLANK}


def _try(native: Any, compiler: Any, grammar: bytes) -> str:
    try:
        tag = json.dumps({"type": "structural_tag", "format": _mended(native, json.loads(grammar))}, ensure_ascii=False)
        size = compiler.compile_structural_tag(tag).memory_size_bytes()
    except Exception as error:  # the bindings raise many kinds
        if isinstance(error, MemoryError) or "bad_alloc" in str(error):
            return f"-the grammar needs more than {MEMORY_BYTES >> 20} MiB to compile; simplify it"
        reason = re.sub(r"\[[\d:]+\] \S+:\d+: (Check failed: .*? is false: )?", "", str(error))
        return f"-the grammar is invalid: {reason.strip()[:500]}"
    if size > COMPILED_BYTES:
        return f"-the grammar compiles to {size >> 20} MiB, and may take {COMPILED_BYTES >> 20} MiB; simplify it"
    return f"+{tag}"


def _reply(worker: socket.socket, text: str) -> NoReturn:
    worker.sendall(text.encode(errors="replace") + b"\n")  # the line break says that it is whole
    os._exit(0)


def _watch(worker: socket.socket, cpu_seconds: float) -> NoReturn:
    deadline = time.monotonic() + WALL_SECONDS
    while time.process_time() < cpu_seconds and time.monotonic() < deadline:
        time.sleep(0.05)
        if time.process_time() > QUICK_SECONDS:
            os.setpriority(os.PRIO_PROCESS, os.getpid(), max(NICENESS, os.getpriority(os.PRIO_PROCESS, 0)))
    _reply(worker, "-the grammar takes too long to compile; simplify it, starting with large counts of repeats")


def _limit(worker: socket.socket, cpu_seconds: float) -> None:
    threading.Thread(target=_watch, args=(worker, cpu_seconds), daemon=True).start()  # compiling releases the GIL
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)  # the bindings' handler, which prints a trace, can hang
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + MEMORY_BYTES,) * 2)
        resource.setrlimit(resource.RLIMIT_STACK, (STACK_BYTES,) * 2)


def main(tokenizer: str, vocab_size: str, cpu_seconds: str) -> None:
    native = _bindings()
    vocabulary = _vocabulary(native, Path(tokenizer), int(vocab_size))
    compiler = native.GrammarCompiler(vocabulary, 1, True, -1, False)
    # Every fork then finds the masks of strings, numbers and whitespace ready.
    _try(native, compiler, b'{"type": "json_schema", "json_schema": {}}')
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    questions = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(questions, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as worker:
            if os.fork() == 0:
                try:
                    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # xgrammar's warnings quote the grammar
                    if not (grammar := worker.makefile("rb").read()):
                        _reply(worker, f"+{vocabulary.serialize_json()}")
                    _limit(worker, float(cpu_seconds))
                    _reply(worker, _try(native, compiler, grammar))
                finally:
                    os._exit(1)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
