"""What one shard holds: the result of a scan, and the unit that the cache keeps."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.storage.cache.folder import replacing

MEMBER = np.dtype(
    [
        ("sample", "<u4"),  # within the shard
        ("field", "<u4"),  # into ShardScan.fields
        ("shard", "<i4"),  # where the bytes are, counted from the sample's own shard
        ("offset", "<u8"),  # in units of TAR_BLOCK
        ("size", "<u4"),
        ("crc", "<u4"),
        ("digest", "<u8"),
        ("shape", "<u4"),  # into ShardScan.shapes
    ]
)


class Fault(NamedTuple):
    """Why a sample, or the rest of a shard, cannot be indexed."""

    key: str | None  # None where the whole shard is at fault
    cause: str


@dataclass
class ShardScan:
    """The sound samples of one shard, with their members, and the faults of the others."""

    size: int = 0
    version: str = ""
    compression: str | None = None
    unpacked_size: int = 0
    keys: list[str] = field(default_factory=list)
    fields: list[str] = field(default_factory=list)
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    members: NDArray[np.void] = field(default_factory=lambda: np.empty(0, MEMBER))  # by sample
    ignored: dict[str, tuple[int, str]] = field(default_factory=dict)  # why: (count, first name)
    faults: list[Fault] = field(default_factory=list)
    # For each column that was asked for: the offset of each member, and its value.
    values: dict[str, list[tuple[int, Any]]] = field(default_factory=dict)
    joined: bool = False  # its members belong to the samples of other shards

    def save(self, path: Path) -> None:
        """One line of JSON, then the member table."""
        head = {name: value for name, value in vars(self).items() if name != "members"}
        with replacing(path) as file:
            file.write(json.dumps(head).encode() + b"\n" + self.members.tobytes())

    @classmethod
    def load(cls, path: Path) -> "ShardScan":
        line, _, table = path.read_bytes().partition(b"\n")
        head: dict[str, Any] = json.loads(line)
        head["shapes"] = list(map(tuple, head["shapes"]))
        head["faults"] = [Fault(*fault) for fault in head["faults"]]
        return cls(**head, members=np.frombuffer(table, MEMBER))


# Gives each shard's URL and scan, as often as it is called.
ShardScans = Callable[[], Iterable[tuple[str, ShardScan]]]
