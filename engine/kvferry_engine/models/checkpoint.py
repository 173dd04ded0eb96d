"""Where a model's tensors come from: safetensors files, or a random generator."""

from __future__ import annotations

import hashlib
import json
import re
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvferry_protocol.errors import SetupError

# A multimodal checkpoint keeps its text model under `language_model.` or `model.language_model.`.
_TEXT_MODEL = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class Checkpoint(Protocol):
    def tensor(self, name: str, shape: tuple[int, ...] | None) -> Tensor:
        """In the dtype that it is stored in. Without a `shape`, any will do."""

    def has(self, name: str) -> bool: ...

    def identity(self) -> str:
        """Equal for equal weights, wherever they are stored."""


def typed(checkpoint: Checkpoint, name: str, shape: tuple[int, ...] | None, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    tensor = checkpoint.tensor(name, shape)
    if tensor.dtype not in dtypes:
        raise SetupError(
            f"the checkpoint's {name} is {tensor.dtype}, but its config makes it {' or '.join(map(str, dtypes))}; "
            "quantized weights need a quantization_config that describes them"
        )
    return tensor


def text_model_name(name: str) -> str:
    return _TEXT_MODEL.sub("", name)


class SafetensorsCheckpoint:
    def __init__(self, folder: Path, *, identified: bool = True) -> None:
        """If it is to be `identified`, the files are hashed while the model loads. Otherwise only when asked."""
        index = folder / "model.safetensors.index.json"
        try:
            names = (
                set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
            )
            self._paths = [folder / name for name in sorted(names)]
            stored = [(path, name) for path in self._paths for name in safe_open(path, "pt").keys()]  # noqa: SIM118
        except (OSError, SafetensorError, ValueError, KeyError) as error:
            raise SetupError(f"could not read safetensors weights in {folder}: {error}") from error
        self._where = {text_model_name(name): (path, name) for path, name in stored}
        each = ThreadPoolExecutor(thread_name_prefix="digest").map if identified else map
        self._digests = each(_digest, self._paths)

    def tensor(self, name: str, shape: tuple[int, ...] | None) -> Tensor:
        if name not in self._where:
            raise SetupError(f"the checkpoint has no tensor {name}, which its config calls for")
        # The file is mapped only while its tensor lives, so that loading never holds the weights twice.
        path, stored_name = self._where[name]
        tensor = safe_open(path, "pt").get_tensor(stored_name)
        if shape is not None and tensor.shape != shape:
            raise SetupError(f"the checkpoint's {name} is {list(tensor.shape)}, but its config makes it {list(shape)}")
        return tensor

    def has(self, name: str) -> bool:
        return name in self._where

    def identity(self) -> str:
        return ",".join(self._digests)


def _digest(path: Path) -> str:
    blob = path.resolve()
    if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
        return blob.name  # the hub's cache names a large file by its SHA-256
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class DummyCheckpoint:
    """Random weights that are the same in every process, so that workers can share pages."""

    @cached_property
    def noise(self) -> Tensor:
        # Drawing billions of numbers takes minutes, so tensors are cut from a short run. Its length is a prime.
        return torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)).mul(0.02).bfloat16()

    def tensor(self, name: str, shape: tuple[int, ...] | None) -> Tensor:
        values = cut_from(self.noise, name, shape or ())
        return values + 1 if "norm" in name or name.endswith(("scale", "scalar")) else values

    def has(self, name: str) -> bool:
        return False

    def identity(self) -> str:
        return "dummy"


def cut_from(noise: Tensor, name: str, shape: tuple[int, ...]) -> Tensor:
    size = torch.Size(shape).numel()
    run = noise.roll(zlib.crc32(name.encode()))[:size]
    return run.repeat(-(-size // len(run)))[:size].view(shape)
