import json
import os
import random
import traceback

import pytest

from kvferry_gateway import access, tenants_file
from kvferry_gateway.listening import api_keys
from kvferry_gateway.tenants_file import Entry, parse
from kvferry_protocol.errors import SetupError
from kvferry_protocol.messages import Generate
from kvferry_protocol.settings import GatewaySettings
from tests.gateway.test_access import bearer
from tests.gateway.waiting import until

FILE = """\
tenants:
  - name: search
    keys: [old-key, other-key]
  - name: ops
    keys:
      - admin-key
    admin: true
"""


class Mount:
    """A Secret as the kubelet mounts it: the file is a link through `..data`, which is swapped."""

    def __init__(self, folder):
        self.folder, self.path, self.versions = folder, folder / "tenants.yaml", 0
        self.path.symlink_to("..data/tenants.yaml")

    def write(self, text):
        self.versions += 1
        version = self.folder / f"..{self.versions}"
        version.mkdir()
        if text is not None:
            (version / "tenants.yaml").write_text(text)
        (self.folder / "..new").symlink_to(version.name)
        os.replace(self.folder / "..new", self.folder / "..data")


@pytest.fixture
def mount(tmp_path):
    mount = Mount(tmp_path)
    mount.write(FILE)
    return mount


@pytest.fixture
def edit(mount, caplog, monkeypatch):
    monkeypatch.setattr(access, "RELOAD_SECONDS", 0.01)
    caplog.set_level("INFO", "kvferry")

    async def edit(text, logged="loaded"):
        caplog.clear()
        mount.write(text)
        await until(lambda: logged in caplog.text)

    return edit


async def statuses(gateway, *keys, path="/v1/models"):
    return [(await gateway.http.get(path, headers=bearer(key) if key else {})).status_code for key in keys]


async def test_only_admins_and_bare_keys_read_the_fleet(start_gateway, decode, mount):
    gateway = await start_gateway(decode, tenants_file=str(mount.path), api_key=["bare"])
    keys = "old-key", "admin-key", "bare", "ops", None
    assert await statuses(gateway, *keys) == [200, 200, 200, 401, 401]
    assert await statuses(gateway, *keys, path="/fleet") == [403, 200, 200, 401, 401]
    assert await statuses(gateway, "old-key", path="/%66leet") == [403]


async def test_rotating_a_key_keeps_the_cache_and_needs_no_restart(start_gateway, decode, mount, edit):
    gateway = await start_gateway(decode, tenants_file=str(mount.path))
    for key in ("old-key", "other-key", "admin-key"):
        await gateway.complete("a", bearer(key))
    await edit(FILE.replace("old-key", "new-key") + "  - {name: late, keys: [late-key]}\n")
    assert await statuses(gateway, "old-key", "late-key") == [401, 200]
    await gateway.complete("a", bearer("new-key"))
    old, other, admin, new = (request.salt for request in decode.got(Generate))
    assert old == other == new != admin
    metrics = (await gateway.http.get("/metrics")).text
    assert 'tenant="search"' in metrics and 'tenant="late"' in metrics and "-key" not in metrics


async def test_a_bad_edit_keeps_the_last_good_tenants_and_an_empty_list_admits_nobody(
    start_gateway, decode, mount, edit, caplog
):
    gateway = await start_gateway(decode, tenants_file=str(mount.path))
    for bad in (None, "", FILE.replace("other-key]", "new-key")):
        await edit(bad, "keeping the last good tenants")
        assert await statuses(gateway, "old-key", "new-key", None) == [200, 401, 401]
        assert "-key" not in caplog.text
    await edit("tenants: []")
    assert await statuses(gateway, "old-key", "admin-key", None) == [401, 401, 401]
    await edit(FILE)
    assert await statuses(gateway, "old-key") == [200]


async def test_a_file_caught_half_written_is_not_taken(start_gateway, decode, mount, edit, monkeypatch, caplog):
    await start_gateway(decode, tenants_file=str(mount.path))
    reads = [b"[{name: a, keys: half}]"]
    monkeypatch.setattr(tenants_file, "read", lambda *_: reads.pop() if reads else b"[]")
    await until(lambda: "loaded 0 tenants" in caplog.text)
    assert "loaded 1 tenants" not in caplog.text


def test_a_file_takes_the_place_of_a_generated_key_and_is_checked_at_start(mount, capsys):
    def keys(path):
        return api_keys(GatewaySettings(model="m", fleet_secret="s", workers=["w:1"], tenants_file=str(path)), "::")

    assert keys(mount.path) == [] and not capsys.readouterr().out
    for path in (mount.folder, mount.folder / "absent"):
        with pytest.raises(SetupError, match="no regular file"):
            keys(path)
    mount.write(FILE + "#" * 2**20)
    with pytest.raises(SetupError, match="1 MiB"):
        keys(mount.path)


def test_a_file_is_read_as_people_and_their_editors_write_it():
    entries = [Entry("search", ["old-key", "other-key"]), Entry("ops", ["admin-key"], True)]
    listed = [{"name": f" {e.name}", "keys": [f"{key}\n" for key in e.keys], "admin": e.admin} for e in entries]
    for text in (FILE, FILE.replace("\n", " \t\r\n"), json.dumps({"tenants": listed}, indent="\t"), json.dumps(listed)):
        for encoding in ("utf-8", "utf-8-sig", "utf-16"):
            assert parse(text.encode(encoding)) == entries
    keys = ["0123", "1_000", "1e3", "0x1F", "1.50", "12:30", "no", "2024-01-01", "a+/b=="]
    assert parse(f"- name: 007\n  keys: [{', '.join(keys)}]".encode()) == [Entry("007", keys)]
    assert parse(b"- {name: a, keys: one, admin: 'False'}\n- {name: b, keys: }") == [
        Entry("a", ["one"]),
        Entry("b", []),
    ]
    assert parse(b"tenants:\n") == parse(b"[]") == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("- name: a\n  keys: [SECRET", "line 2: this is not valid"),
        ("- name: a\n  keys: *SECRET", "line 2: this is not valid"),
        ("- name: a\n  SECRET: true", "line 2: unknown or repeated field"),
        ("- name: a\n  keys: k\n  keys: SECRET", "line 3: unknown or repeated field"),
        ("SECRET", "needs 'tenants'"),
        ("- SECRET", "needs 'name' and 'keys'"),
        ("- {name: 'SECRET\\n\"', keys: []}", "a name is"),
        ("- {name: a, keys: [SECRET too]}", "without spaces"),
        ("- {name: a, keys: [SECRET, null]}", "a key is"),
        ("- {name: a, keys: ['']}", "a key is"),
        ("- {name: a, keys: [], admin: SECRET}", "true or false"),
        ("- {name: a, keys: [SECRET]}\n- {name: b, keys: [SECRET]}", "line 2: an earlier tenant has one"),
        ("- {name: SECRET, keys: []}\n- {name: SECRET, keys: []}", "same name"),
        ("- {name: SECRET, keys: [SECRET]}", "names are public"),
    ],
)
def test_an_error_gives_the_line_and_never_quotes_the_file(text, cause):
    with pytest.raises(SetupError, match=cause) as caught:
        parse(text.encode())
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))


def test_any_damage_gives_tenants_or_a_setup_error():
    rng, refused = random.Random(0), 0
    pieces = [bytes([byte]) for byte in b"[]{}:-,&*!|>?'\"%#\n\t \0\xff"] + [b'"\\UFFFFFFFF"', b"&a [*a]", b"---\n"]
    for _ in range(300):
        data = bytearray(FILE.encode())
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.randrange(12)] = rng.choice(pieces)
        try:
            assert all(entry.name and all(entry.keys) for entry in parse(bytes(data)))
        except SetupError as error:
            refused += 1
            assert "-key" not in str(error)
    assert 0 < refused < 300
