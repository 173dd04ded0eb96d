"""Folders under `--disk-cache-dir` that no other user can read or plant files in. KV gives away the prompts."""

from __future__ import annotations

import os
import stat
from pathlib import Path

from kvferry_protocol.errors import SetupError


def private_folder(root: str, *names: str) -> Path:
    """Make `root/names...`. The root may be shared, as a mounted volume is; each folder below it is ours alone."""
    folder = Path(root).expanduser()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in names:
            folder /= name
            folder.mkdir(mode=0o700, exist_ok=True)
            found = folder.lstat()
            if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode):
                raise SetupError(f"{folder} is a link or another user's; choose another --disk-cache-dir")
            folder.chmod(0o700)
    except OSError as error:
        raise SetupError(f"--disk-cache-dir: cannot use {folder}: {error.strerror}") from error
    return folder
