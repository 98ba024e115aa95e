"""What a manifest may hold beside its index: columns, repeats, and the dataset it was cut from."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from shardpipe.manifest.columns import Column, Ints, Labels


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
    """All three. A manifest that has none of them is one that the first release could write."""

    columns: Mapping[str, Column] = {}
    counts: Counts | None = None
    parent: Parent | None = None


def extras_crc(head: Mapping[str, Any]) -> str:
    """Apart from `layout_crc`, which releases that know no extras work out too."""
    layout = [head.get(name) for name in ("columns", "repeats", "view_of")]
    return f"{crc32(json.dumps(layout, sort_keys=True).encode()):08x}"


def read_extras(head: Mapping[str, Any], mapped: Callable[[str], NDArray[Any]]) -> Extras:
    """`mapped` gives the array that a description names. Damage is a `ValueError`."""
    if not head.keys() & {"columns", "repeats", "view_of", "extras_crc32"}:
        return Extras()
    if extras_crc(head) != head.get("extras_crc32"):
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
            labels = Labels(mapped(entry.get("text", "")), mapped(entry.get("end", "")))
        return Column(entry["kind"], for_each_sample(entry["values"]), entry.get("missing"), labels)

    counts = parent = None
    if repeats := head.get("repeats"):
        counts = Counts(for_each_sample(repeats["group"]), mapped(repeats["rate"]), repeats["unit"])
    if whole := head.get("view_of"):
        parent = Parent(whole["dataset"], whole["samples"], for_each_sample(whole["numbers"]))
    return Extras({name: column(e) for name, e in head.get("columns", {}).items()}, counts, parent)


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
    return entries | {"extras_crc32": extras_crc(entries)} if entries else {}
