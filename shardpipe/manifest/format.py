"""The stored form of a manifest: its JSON, its extras beside the index, and their checks.

docs/reference/formats.md describes each entry.
"""

import json
import os
import reprlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from shardpipe.arrays import Ints
from shardpipe.errors import ShardpipeError, printable
from shardpipe.manifest.columns import Column, TextValues
from shardpipe.manifest.windows.stored import LIST_FORM, TABLE_FORM, WindowList, WindowTable
from shardpipe.storage.filetypes import HEAD_BYTES, identify
from shardpipe.storage.locations.json_lists import list_format

FORMAT = "shardpipe-manifest"
VERSION = 3  # 2 added repeats and precomputed values; 3 added members' digests, stretches and roles

# Names that a writer stores and a reader looks for.
PRECOMPUTED = "precomputed"  # an entry of the JSON, in a result of `precompute`
RECORDS, RECORD_FORMAT = "records", "shardpipe-precomputed"  # a folder of it, and the files in that
TABLE_JOIN = "the table"  # among the `joins`: the keys that `--table` did not match
DAMAGED = "damaged or missing samples"  # among the `ignored`: the files that `pack` left out
NAME = "name.txt"  # the member in which `pack` keeps a sample's original name
YOLO_BOXES, COCO_BOXES = "boxes.txt", "boxes.json"  # those in which it keeps boxes
ANNOTATION_RECORD = "boxes-and-masks.json"  # a file beside its manifest, with the classes' names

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
    "stretches?": dict.fromkeys(("data", "digest", "start", "size", "outline"), str),
    "roles?": {str: {"kind": str}},
    "joins?": {str: {"samples without it": _UNMATCHED, "keys without a sample": _UNMATCHED}},
    "splits?": [str],
    "filtered_by?": [str],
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
    "windows?": TABLE_FORM,
    "window_list?": LIST_FORM,
    "precomputed?": {"values": {str: [str]}, "own?": [str], "source_shards": _COUNT, "job?": str},
}


class Counts(NamedTuple):
    """The visits that each sample is to have in an epoch, by groups that have equally many."""

    group_of: Ints  # [sample]
    rates: NDArray[np.float64]  # [group]: the visits to each of its samples
    unit: int  # a group's visits are met to one part in this many


class Parent(NamedTuple):
    """The dataset that a saved view was made from. States know the view by this."""

    dataset: str
    samples: int
    numbers: Ints  # [sample]: its number there


class Extras(NamedTuple):
    """What a manifest may hold beside its index. The first release could write one with none."""

    columns: Mapping[str, Column] = {}
    counts: Counts | None = None
    parent: Parent | None = None
    windows: WindowTable | None = None  # if its samples are windows
    window_list: WindowList | None = None  # those of its samples, from `index --windows`


class ListInstead(ShardpipeError):
    """A JSON file that is no manifest but another library's list of shards, to be indexed."""


def read_head(path: Path, name: str) -> dict[str, Any]:
    """Raises `ValueError` if it is a manifest, but a damaged one."""
    head = _parse_json(path, name)
    if writer := list_format(head):
        raise ListInstead(
            printable(
                f"{name} is not a shardpipe manifest but a list of shards of {writer}. Give it to "
                "`shardpipe index`, which writes one."
            )
        )
    if not isinstance(head, dict) or head.get("format") != FORMAT:
        mds = isinstance(head, dict) and head.keys() == {"version", "shards"}
        raise _not_a_manifest(name, "the index of an MDS dataset" if mds else "some other JSON")
    _check_form(head, {"version": _COUNT[1:]}, "")
    if head["version"] > VERSION:
        raise ShardpipeError(
            f"{name} has format version {head['version']}, and this release reads "
            f"versions up to {VERSION}. Upgrade shardpipe."
        )
    _check_form(head, _FORM, "")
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
        raise _not_a_manifest(name, what, "It is not JSON. ")
    return what


def layout_crc(head: Mapping[str, Any]) -> str:
    """A checksum of all in the JSON that gives the tables their meaning. URLs may be edited."""
    layout = [head[name] for name in ("dataset", "block", "keys", "shapes", "fields")]
    layout.append([shard["samples"] for shard in head["shards"]])
    layout += [head[name] for name in ("roles", "stretches") if name in head]
    return f"{crc32(json.dumps(layout, sort_keys=True).encode()):08x}"


def _extras_crc(head: Mapping[str, Any]) -> str:
    """Apart from `layout_crc`, which releases that know no extras work out too."""
    layout = [head.get(name) for name in ("columns", "repeats", "view_of")]
    layout += [head[name] for name in ("windows", "window_list") if name in head]
    return f"{crc32(json.dumps(layout, sort_keys=True).encode()):08x}"


def read_extras(head: Mapping[str, Any], mapped: Callable[[str], NDArray[Any]]) -> Extras:
    """`mapped` gives the array that a description names. Damage is a `ValueError`."""
    if not head.keys() & {"columns", "repeats", "view_of", "extras_crc32"}:
        return Extras()
    if _extras_crc(head) != head.get("extras_crc32"):
        raise ValueError("its JSON fails its checksum")

    def for_each_sample(description: str) -> NDArray[Any]:
        if len(values := mapped(description)) != head["samples"]:
            raise ValueError(f"{description} has a wrong length")
        return values

    def column(entry: Mapping[str, Any]) -> Column:
        if entry["kind"] not in ("number", "boolean", "text"):
            raise ValueError(f"a column cannot be of the kind {entry['kind']!r}")
        labels = None
        if entry["kind"] == "text":
            labels = TextValues(mapped(entry.get("text", "")), mapped(entry.get("end", "")))
        return Column(entry["kind"], for_each_sample(entry["values"]), entry.get("missing"), labels)

    counts = parent = None
    if repeats := head.get("repeats"):
        counts = Counts(for_each_sample(repeats["group"]), mapped(repeats["rate"]), repeats["unit"])
    if whole := head.get("view_of"):
        parent = Parent(whole["dataset"], whole["samples"], for_each_sample(whole["numbers"]))
    columns = {name: column(entry) for name, entry in head.get("columns", {}).items()}
    windows = listed = None
    if entry := head.get("windows"):
        windows = WindowTable.read(entry, mapped, head["samples"])
    if entry := head.get("window_list"):
        listed = WindowList.read(entry, mapped, head["samples"])
    return Extras(columns, counts, parent, windows, listed)


def describe_extras(extras: Extras, store: Callable[[NDArray[Any]], str]) -> dict[str, Any]:
    """The entries of the JSON. `store` puts an array in the tables, and describes it."""
    entries: dict[str, Any] = {}
    for name, column in sorted(extras.columns.items()):
        entry: dict[str, Any] = {"kind": column.kind, "values": store(column.values)}
        if column.missing is not None:
            entry["missing"] = column.missing
        if labels := column.labels:
            ends = labels.ends.astype(np.min_scalar_type(len(labels.text)))
            entry |= {"text": store(labels.text), "end": store(ends)}
        entries.setdefault("columns", {})[name] = entry
    if counts := extras.counts:
        group_of, rates, unit = counts
        entries["repeats"] = {"group": store(group_of), "rate": store(rates), "unit": unit}
    if parent := extras.parent:
        entries["view_of"] = parent._asdict() | {"numbers": store(parent.numbers)}
    if extras.windows:
        entries["windows"] = extras.windows.describe(store)
    if extras.window_list:
        entries["window_list"] = extras.window_list.describe(store)
    return entries | {"extras_crc32": _extras_crc(entries)} if entries else {}


def _parse_json(path: Path, name: str) -> Any:
    if os.path.isdir(path):
        raise _not_a_manifest(name, "a folder")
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
            raise _not_a_manifest(name, what, "It is not JSON. ") from None
        if what == "JSON" and error.msg == "Extra data":
            raise _not_a_manifest(name, "JSON Lines") from None
        raise ValueError(f"it is not JSON ({error})") from None


def _not_a_manifest(name: str, what: str, detail: str = "") -> ShardpipeError:
    fault = printable(f"{name} is not a shardpipe manifest but {what}.")
    return ShardpipeError(f"{fault} {detail}`shardpipe index` writes a manifest.")


def _check_form(value: Any, form: Any, where: str) -> None:
    if isinstance(form, range):
        if type(value) is not int or value not in form:
            rule = f"a whole number from {form[0]} to {form[-1]:,}"
            raise ValueError(f"{where} must be {rule}, not {reprlib.repr(value)}")
    elif not isinstance(value, type(form) if isinstance(form, dict | list) else form):
        raise ValueError(f"{where} cannot be {reprlib.repr(value)}")
    elif isinstance(form, list):
        for number, item in enumerate(() if _all_fit(value, form[0]) else value):
            _check_form(item, form[0], f"{where}[{number}]")
    elif isinstance(form, dict):
        for key, inner in form.items():
            for name in value if key is str else [key.removesuffix("?")]:
                inside = f"{where}.{name}" if where else name
                if name in value:
                    _check_form(value[name], inner, inside)
                elif name == key:
                    raise ValueError(f"{inside} is missing")


def _all_fit(values: Collection[Any], form: Any) -> bool:
    """A quick look at flat entries, such as a million shards. False only says to look closer."""
    kinds = set(map(type, values))
    if isinstance(form, range):
        return kinds <= {int} and (not values or (min(values) in form and max(values) in form))
    if isinstance(form, list):
        return False
    if not isinstance(form, dict):
        return all(issubclass(kind, form) for kind in kinds)
    if kinds != {dict} or str in form:
        return False
    present = set().union(*values)
    for key, inner in form.items():
        name = key.removesuffix("?")
        own = [value[name] for value in values if name in value] if name in present else []
        if (name == key and len(own) < len(values)) or not _all_fit(own, inner):
            return False
    return True
