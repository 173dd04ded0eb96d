"""The fleet secret of a `kvferry serve` that has a disk cache.

Tenants' salts derive from the secret, and page keys from the salts, so the pages on disk are of use only as long as
the secret lasts. It is kept beside them, and like them it is replaced if it is damaged.
"""

from __future__ import annotations

import fcntl
import os
import re
from contextlib import suppress

from pydantic import SecretStr

from kvferry.plan import new_secret
from kvferry_protocol.private_folder import private_folder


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
