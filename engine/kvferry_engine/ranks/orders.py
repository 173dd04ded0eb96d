"""What rank 0 tells its followers. Passes and copies each have a link, on which an empty message answers an order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields
from typing import Any, Literal

import msgspec
import numpy as np
import torch
from torch import Tensor

from kvferry_engine.cache.pool import Page
from kvferry_engine.passes import Pass

Direction = Literal["to_host", "to_device", "to_device_by_layer"]

_TENSOR = 1  # a MessagePack extension
_PASS_FIELDS = [field.name for field in fields(Pass)]


def _pack_tensor(tensor: Tensor) -> msgspec.msgpack.Ext:
    array = tensor.numpy()
    return msgspec.msgpack.Ext(_TENSOR, msgspec.msgpack.encode((array.dtype.str, array.shape, array.tobytes())))


def _unpack_tensor(_: int, data: memoryview) -> Tensor:
    dtype, shape, values = msgspec.msgpack.decode(data)
    return torch.from_numpy(np.frombuffer(bytearray(values), dtype).reshape(shape))


_encode = msgspec.msgpack.Encoder(enc_hook=_pack_tensor).encode
_decode = msgspec.msgpack.Decoder(ext_hook=_unpack_tensor).decode


def pack_pass(work: Pass, waits_for_loads: bool) -> bytes:
    return _encode([waits_for_loads, *(getattr(work, name) for name in _PASS_FIELDS)])


def unpack_pass(order: bytes) -> tuple[Pass, bool]:
    waits_for_loads, *values = _decode(order)
    work = Pass(*values)
    work.rank_rows, work.tail_rows = tuple(work.rank_rows), tuple(work.tail_rows)  # MessagePack has only lists
    return work, waits_for_loads


def pack_copy(direction: Direction, targets: Sequence[Page], sources: Sequence[Page]) -> bytes:
    return _encode([direction, *([(page.group, page.blocks) for page in pages] for pages in (targets, sources))])


def unpack_copy(order: bytes) -> tuple[Direction, list[Page], list[Page]]:
    def pages(listed: list[Any]) -> list[Page]:
        return [Page(group, blocks) for group, blocks in listed]

    direction, targets, sources = _decode(order)
    return direction, pages(targets), pages(sources)
