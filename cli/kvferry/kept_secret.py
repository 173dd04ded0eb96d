"""The fleet secret of a `kvferry serve` or an `LLM` that has a disk cache.

Tenants' salts derive from the secret, and page keys from the salts, so the pages on disk are of use only as long as
the secret lasts. It is kept beside them, and like them it is replaced if it is damaged.
"""

from __future__ import annotations

import fcntl
import os
import re
from collections.abc import Callable
from contextlib import suppress

from pydantic import SecretStr

from kvferry.plan import ServeSettings, new_secret
from kvferry_protocol.errors import SetupError
from kvferry_protocol.private_folder import private_folder


def fit_to_disk(settings: ServeSettings, warn: Callable[[str], None]) -> ServeSettings:
    if settings.disk_cache_dir is None:
        if settings.disk_cache_size:
            raise SetupError("--disk-cache-size needs --disk-cache-dir")
        return settings
    try:
        return settings.model_copy(update={"fleet_secret": kept_secret(settings.disk_cache_dir)})
    except OSError as error:
        warn(f"Cannot keep a secret in --disk-cache-dir ({error.strerror}), so the next launch will start cold.")
        return settings


def kept_secret(disk_cache_dir: str) -> SecretStr:
    folder = private_folder(disk_cache_dir, "v1")
    path, draft = folder / "fleet-secret", folder / "fleet-secret.new"
    with open(folder / "lock", "wb", opener=_open_private) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # launches that start together must end up with the same one
        with suppress(FileNotFoundError):
            if re.fullmatch(rb"[0-9a-f]{48}", kept := path.read_bytes().strip()):
                return SecretStr(kept.decode())
        secret = new_secret()
        with open(draft, "wb", buffering=0, opener=_open_private) as file:
            file.write(secret.get_secret_value().encode())
            os.fsync(file)
        draft.replace(path)
        return secret


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
