"""Reads the file of named tenants, in YAML or JSON, and files of bare keys.

A key can be mistyped into any place of the file, so an error gives a line number and never quotes the file. Values are
taken from the parser's nodes, as they were written: YAML would read the keys 0123 and 1_000 as numbers.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from kvferry_protocol.errors import SetupError

MAX_BYTES = 2**20  # as much as a Secret holds
TENANTS_FLAG, KEYS_FLAG = "--tenants-file", "--api-key-file"
_NAME = re.compile(r"\w[\w .@+:/-]{0,62}")
_KEY = re.compile(r"[!-~]+")
_NULL = "tag:yaml.org,2002:null"


@dataclass(frozen=True)
class Entry:
    name: str
    keys: list[str] = field(repr=False)
    admin: bool = False


class TenantsFileError(SetupError):
    def __init__(self, problem: str, mark: yaml.Mark | None = None, flag: str = TENANTS_FLAG) -> None:
        super().__init__(f"{flag}{f', line {mark.line + 1}' if mark else ''}: {problem}")


def read(path: str, flag: str = TENANTS_FLAG) -> bytes:
    try:
        place = Path(path).expanduser()
        if not place.is_file():  # opening a pipe would wait for a writer
            raise TenantsFileError("there is no regular file at that path", flag=flag)
        with place.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise TenantsFileError(f"cannot read it: {error.strerror}", flag=flag) from None
    if len(data) > MAX_BYTES:
        raise TenantsFileError("it is over the limit of 1 MiB", flag=flag)
    return data


def parse_keys(data: bytes) -> list[str]:
    keys = data.decode(json.detect_encoding(data), "replace").split()
    if not keys or not all(key.isprintable() and "\ufffd" not in key for key in keys):
        raise TenantsFileError("it must hold at least one key, as text, with whitespace between keys", flag=KEYS_FLAG)
    return keys


def parse(data: bytes) -> list[Entry]:
    root = _compose(data)
    if not isinstance(root, yaml.SequenceNode):
        root = _fields(root, ["tenants"], "the file")["tenants"]
    entries: dict[str, Entry] = {}
    taken: set[str] = set()
    for node in _items(root):
        entry = _entry(node)
        if entry.name in entries:
            raise TenantsFileError("an earlier tenant has the same name", node.start_mark)
        if taken.intersection(entry.keys):
            raise TenantsFileError("an earlier tenant has one of this tenant's keys", node.start_mark)
        entries[entry.name] = entry
        taken.update(entry.keys)
    if taken & entries.keys():
        raise TenantsFileError("a key is also a tenant's name, and names are public")
    return list(entries.values())


def _compose(data: bytes) -> yaml.Node:
    try:
        # YAML refuses the tabs that JSON is often indented with.
        root: yaml.Node | None = yaml.compose(data.decode(json.detect_encoding(data)).expandtabs(), yaml.SafeLoader)
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        raise TenantsFileError("this is not valid YAML or JSON", getattr(error, "problem_mark", None)) from None
    if root is None:  # as it also is for a moment while an editor saves it
        raise TenantsFileError("it is empty; to admit nobody, write 'tenants: []'")
    return root


def _entry(node: yaml.Node) -> Entry:
    fields = _fields(node, ["name", "keys"], "a tenant", optional=["admin"])
    name = _text(fields["name"], _NAME, "a name is a letter or digit, then up to 62 of those, spaces and . _ - @ + : /")
    keys = [_text(key, _KEY, "a key is ASCII text without spaces; try quotes") for key in _items(fields["keys"])]
    if "admin" not in fields:
        return Entry(name, keys)
    admin = _text(fields["admin"], re.compile("(?i)true|false|yes|no"), "admin is true or false")
    return Entry(name, keys, admin.lower() in ("true", "yes"))


def _fields(node: yaml.Node, required: list[str], what: str, optional: Collection[str] = ()) -> dict[str, yaml.Node]:
    known = [*required, *optional]
    fields: dict[str, yaml.Node] = {}
    for name, value in node.value if isinstance(node, yaml.MappingNode) else []:
        if name.value not in known or name.value in fields:
            raise TenantsFileError(f"unknown or repeated field; {what} has {', '.join(known)}", name.start_mark)
        fields[name.value] = value
    if missing := [repr(name) for name in required if name not in fields]:
        raise TenantsFileError(f"{what} needs {' and '.join(missing)}", node.start_mark)
    return fields


def _items(node: yaml.Node) -> list[yaml.Node]:
    """A list's items. One item may stand for its list, and deleting the last one leaves a null."""
    if isinstance(node, yaml.SequenceNode):
        return list(node.value)
    return [] if node.tag == _NULL else [node]


def _text(node: yaml.Node, pattern: re.Pattern[str], rule: str) -> str:
    text = node.value.strip() if isinstance(node, yaml.ScalarNode) and node.tag != _NULL else ""
    if not pattern.fullmatch(text):
        raise TenantsFileError(rule, node.start_mark)
    return text
