"""A manifest's JSON: tells it from other files, and checks the type and range of its values."""

import json
import os
import reprlib
from pathlib import Path
from typing import Any

from shardpipe.errors import ShardpipeError, printable
from shardpipe.storage.filetypes import HEAD_BYTES, identify
from shardpipe.storage.locations.json_lists import list_format

FORMAT = "shardpipe-manifest"
VERSION = 3  # 2 added repeats and precomputed values; 3 added members' digests and roles

_COUNT = range(1 << 50)
_UNMATCHED = {"count": _COUNT, "first": [str]}
# A dict gives each key's form, with ? after a key that may be absent and `str` for any key.
_FORM = {
    "dataset": str,
    "samples": _COUNT[1:],
    "block": range(1, 257),
    "tables": {"bytes": _COUNT[1:], "crc32": str},
    "fields": {str: {str: str}},
    "keys": {"text": str, "end": str},
    "shapes": {"rank": str, "sides": str},
    "roles?": {str: {"kind": str}},
    "joins?": {str: {"samples without it": _UNMATCHED, "keys without a sample": _UNMATCHED}},
    "splits?": [str],
    "excluded?": _COUNT,
    "ignored": {str: {"count": _COUNT, "first": str}},
    "left_out": [{"shard": str, "key": str | None, "cause": str}],
    "shards": [
        {"url": str, "samples": _COUNT, "bytes": _COUNT, "unpacked_bytes?": _COUNT}
        | {"compression?": str | None, "digest?": str, "joined?": bool}
    ],
    "layout_crc32": str,
    "columns?": {str: {"kind": str, "values": str, "missing?": int, "text?": str, "end?": str}},
    "repeats?": {"group": str, "rate": str, "unit": _COUNT[1:]},
    "view_of?": {"dataset": str, "samples": _COUNT, "numbers": str},
    "precomputed?": {"values": {str: [str]}, "own?": [str], "source_shards": _COUNT, "job?": str},
}


class ListInstead(ShardpipeError):
    """A JSON file that is no manifest but another library's list of shards, to be indexed."""


def read_head(path: Path, name: str) -> dict[str, Any]:
    """Raises `ValueError` if it is a manifest, but a damaged one."""
    head = _parsed(path, name)
    if writer := list_format(head):
        raise ListInstead(
            printable(
                f"{name} is not a shardpipe manifest but a list of shards of {writer}. Give it to "
                "`shardpipe index`, which writes one."
            )
        )
    if not isinstance(head, dict) or head.get("format") != FORMAT:
        mds = isinstance(head, dict) and head.keys() == {"version", "shards"}
        raise _other_file(name, "the index of an MDS dataset" if mds else "some other JSON")
    _check(head, {"version": _COUNT[1:]}, "")
    if head["version"] > VERSION:
        raise ShardpipeError(
            f"{name} has format version {head['version']}, and this release reads "
            f"versions up to {VERSION}. Upgrade shardpipe."
        )
    _check(head, _FORM, "")
    return head


def dump_head(head: dict[str, Any]) -> bytes:
    """JSON with one line for each shard, field, column and fault."""

    def dump(value: object) -> str:
        return json.dumps(value, ensure_ascii=False)

    def lines(name: str, value: Any) -> str:
        if value and isinstance(value, list):
            return "[\n    " + ",\n    ".join(map(dump, value)) + "\n  ]"
        if name in ("fields", "roles", "columns"):
            items = (f"{dump(key)}: {dump(item)}" for key, item in value.items())
            return "{\n    " + ",\n    ".join(items) + "\n  }"
        return dump(value)

    text = "{\n" + ",\n".join(f'  "{k}": {lines(k, v)}' for k, v in head.items()) + "\n}\n"
    return text.encode(errors="backslashreplace")


def check_start(start: bytes, name: str) -> str:
    """The kind of text that a file's first bytes show. It raises, so that no huge tar is read."""
    what = found.name if (found := identify(start)) else "JSON"
    if not what.startswith(("JSON", "a manifest", "plain text")):
        raise _other_file(name, what, "It is not JSON. ")
    return what


def _parsed(path: Path, name: str) -> Any:
    if os.path.isdir(path):
        raise _other_file(name, "a folder")
    try:
        with path.open("rb") as file:
            start = file.read(HEAD_BYTES)
            what = check_start(start, name)
            return json.loads(start + file.read())
    except OSError as error:
        raise ShardpipeError(
            f"Cannot read the manifest {path}: {error.strerror}. `shardpipe index` writes one."
        ) from None
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None
    except json.JSONDecodeError as error:
        if what.startswith("plain text") and not start.startswith(b"{"):
            raise _other_file(name, what, "It is not JSON. ") from None
        if what == "JSON" and error.msg == "Extra data":
            raise _other_file(name, "JSON Lines") from None
        raise ValueError(f"it is not JSON ({error})") from None


def _other_file(name: str, what: str, detail: str = "") -> ShardpipeError:
    fault = printable(f"{name} is not a shardpipe manifest but {what}.")
    return ShardpipeError(f"{fault} {detail}`shardpipe index` writes a manifest.")


def _check(value: Any, form: Any, where: str) -> None:
    if isinstance(form, range):
        if type(value) is not int or value not in form:
            rule = f"a whole number from {form[0]} to {form[-1]:,}"
            raise ValueError(f"{where} must be {rule}, not {reprlib.repr(value)}")
    elif not isinstance(value, type(form) if isinstance(form, dict | list) else form):
        raise ValueError(f"{where} cannot be {reprlib.repr(value)}")
    elif isinstance(form, list):
        for number, item in enumerate(value):
            _check(item, form[0], f"{where}[{number}]")
    elif isinstance(form, dict):
        for key, inner in form.items():
            for name in value if key is str else [key.removesuffix("?")]:
                inside = f"{where}.{name}" if where else name
                if name in value:
                    _check(value[name], inner, inside)
                elif name == key:
                    raise ValueError(f"{inside} is missing")
