"""The disk tier on its own."""

import errno
import os
import shutil

import pytest

from kvferry_engine.tiers import disk as disk_module
from kvferry_engine.tiers.disk import Disk
from kvferry_engine.tiers.page_files import HEADER_BYTES
from kvferry_protocol.errors import SetupError

FILE_BYTES = HEADER_BYTES + 100


def page(number):
    return bytes([number]) * 17


def payloads(*numbers):
    return [(page(number), [memoryview(bytearray([number]) * 50) for _ in range(2)]) for number in numbers]


def stored(disk):
    """The pages in the index, which must be the files too."""
    disk.close()
    assert {path.name for path in disk.folder.iterdir()} == {"lock", *(name.hex() for name in disk.pages)}
    return [name[0] for name in disk.pages]


async def test_the_least_recently_used_pages_go_first_also_after_a_restart(tmp_path):
    disk = Disk(tmp_path, "decode", 4 * FILE_BYTES, 1)
    await disk.write(payloads(1, 2, 3))
    disk.touch([page(1)])
    await disk.write(payloads(4, 5))
    assert stored(disk) == [3, 1, 4, 5]
    smaller = Disk(tmp_path, "decode", 3 * FILE_BYTES, 1)
    assert list(smaller.pages) == [page(1), page(4), page(5)]
    await smaller.write(payloads(6, 7, 8, 9))
    assert stored(smaller) == [7, 8, 9]


async def test_a_file_of_format_version_1_opens(tmp_path):
    folder = tmp_path / "v1" / "decode-0"
    folder.mkdir(parents=True)
    (folder / ("07" * 17)).write_bytes(b"kvferry\x01" + b"\x07" * 17 + bytes.fromhex("cbf43926") + b"123456789")
    disk, target = Disk(tmp_path, "decode", None, 1), bytearray(9)
    assert await disk.read([(page(7), [memoryview(target)])]) == 1
    assert target == b"123456789"
    assert stored(disk) == [7]


async def test_a_full_disk_loses_the_write_and_makes_room_for_the_next(tmp_path, monkeypatch, caplog):
    disk, write = Disk(tmp_path, "decode", None, 1), disk_module.write_page

    def write_if_room(folder, name, payload):
        if len(os.listdir(folder)) > 3:
            (folder / name.hex()).touch()
            raise OSError(errno.ENOSPC, "No space left on device")
        write(folder, name, payload)

    monkeypatch.setattr(disk_module, "write_page", write_if_room)
    for numbers in ((1, 2, 3), (4,), (5,)):
        await disk.write(payloads(*numbers))
    assert stored(disk) == [2, 3, 5]
    assert "No space left on device" in caplog.text


async def test_a_folder_that_is_deleted_while_in_use_is_made_anew(tmp_path):
    disk = Disk(tmp_path / "cache", "decode", None, 1)
    await disk.write(payloads(1))
    shutil.rmtree(tmp_path / "cache")
    for number in (2, 3):
        await disk.write(payloads(number))
    assert stored(disk) == [3]


def test_workers_that_share_a_folder_each_get_their_own_part(tmp_path):
    disks = [Disk(tmp_path, role, None, 3) for role in ("decode", "decode", "prefill")]
    disks[0].close()
    disks[0] = Disk(tmp_path, "decode", None, 3)
    assert [disk.folder.name for disk in disks] == ["decode-0", "decode-1", "prefill-0"]
    assert [stored(disk) for disk in disks] == [[], [], []]


def test_a_folder_that_cannot_be_private_is_refused(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "v1").symlink_to(tmp_path)
    with pytest.raises(SetupError, match="--disk-cache-dir: cannot use"):
        Disk(tmp_path / "file", "decode", None, 1)
    with pytest.raises(SetupError, match="is a link or another user's"):
        Disk(tmp_path, "decode", None, 1)
