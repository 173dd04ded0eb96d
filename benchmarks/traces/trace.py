"""Reads a trace in Mooncake's format: a JSON object a line, with a hash id for every 512 tokens of the prompt."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec

from kvferry_protocol.keys import page_keys
from kvferry_protocol.messages import Announce
from kvferry_protocol.reach import Full

PAGE_SIZE = 512
PAGE_BYTES = PAGE_SIZE * 128 * 2**10  # Llama 3.1 8B in 16 bits
# A worker that can serve a trace.
ANNOUNCE = Announce(
    worker_id="",
    role="decode",
    fingerprint="",
    page_size=PAGE_SIZE,
    reaches=[Full()],
    max_model_len=2**20,
    vocab_size=1,
    text_digest="",
    device="simulated",
    transport="simulated",
    page_bytes=[PAGE_BYTES],
)


class _Line(msgspec.Struct):
    timestamp: float  # milliseconds
    input_length: int
    output_length: int
    hash_ids: list[int]


class Arrival(NamedTuple):
    seconds: float
    prompt_tokens: int
    answer_tokens: int
    keys: list[bytes]  # of the prompt's whole pages


@dataclass(frozen=True)
class Trace:
    name: str
    arrivals: list[Arrival]

    @property
    def unique_pages(self) -> int:
        return len({key for arrival in self.arrivals for key in arrival.keys})

    @property
    def prompt_tokens(self) -> int:
        return sum(arrival.prompt_tokens for arrival in self.arrivals)


def read(path: Path, speed: float = 1.0) -> Trace:
    arrivals = []
    for line in msgspec.json.Decoder(_Line).decode_lines(path.read_bytes()):
        keys = page_keys(b"", line.hash_ids[: line.input_length // PAGE_SIZE], 1)
        arrivals.append(Arrival(line.timestamp / 1000 / speed, line.input_length, line.output_length, keys))
    return Trace(path.stem, arrivals)
