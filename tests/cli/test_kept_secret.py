"""The secret that lets a disk cache outlive `kvferry serve`."""

import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvferry.kept_secret import kept_secret
from kvferry_protocol.errors import SetupError


def test_launches_on_one_folder_share_a_secret_that_only_their_user_can_read(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        (secret,) = set(pool.map(kept_secret, [str(tmp_path / "cache")] * 8))
    path = tmp_path / "cache/v1/fleet-secret"
    assert path.read_text() == secret.get_secret_value()
    assert [stat.S_IMODE(found.stat().st_mode) for found in (path, path.parent)] == [0o600, 0o700]
    assert kept_secret(str(tmp_path / "other")) != secret


@pytest.mark.parametrize("damage", [b"", b"0123abcd", b"\xff" * 48])
def test_a_damaged_secret_is_replaced_for_good(tmp_path, damage):
    old = kept_secret(str(tmp_path))
    (tmp_path / "v1/fleet-secret").write_bytes(damage)
    new = kept_secret(str(tmp_path))
    assert len(new) == len(old) and old != new == kept_secret(str(tmp_path))


def test_a_secret_behind_a_link_is_not_trusted(tmp_path):
    kept_secret(str(tmp_path / "planted"))
    (tmp_path / "v1").symlink_to(tmp_path / "planted/v1")
    with pytest.raises(SetupError, match="is a link"):
        kept_secret(str(tmp_path))
