"""What one shard holds: the result of a scan, as the cache keeps it, and what it depends on."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL
from numpy.typing import NDArray
from PIL import Image, ImageFile, PngImagePlugin

from shardpipe.codecs.picture import common
from shardpipe.storage import compression as limits
from shardpipe.storage.files import atomic_write
from shardpipe.storage.tar import Split

SCAN_VERSION = 7  # raise it whenever the same tar would give another ShardScan


MEMBER = np.dtype(
    [
        ("sample", "<u4"),  # within the shard
        ("field", "<u4"),  # into ShardScan.fields
        ("shard", "<i4"),  # where the bytes are, counted from the sample's own shard
        ("offset", "<u8"),  # in units of TAR_BLOCK
        ("size", "<u8"),
        ("crc", "<u4"),
        ("digest", "<u8"),
        ("shape", "<u4"),  # into ShardScan.shapes
    ]
)

# Globals that programs set, and that decide whether Pillow opens an image.
_PILLOW_SETTINGS = {
    "LOAD_TRUNCATED_IMAGES": ImageFile,
    "MAX_IMAGE_PIXELS": Image,
    "MAX_TEXT_CHUNK": PngImagePlugin,
    "MAX_TEXT_MEMORY": PngImagePlugin,
}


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
    # Samples that are indexed, though a member of theirs is of a kind that we do not decode.
    undecodable: list[Fault] = field(default_factory=list)
    # For each column that was asked for: the offset of each member, and its value.
    values: dict[str, list[tuple[int, Any]]] = field(default_factory=dict)
    stretches: dict[int, bytes] = field(default_factory=dict)  # of large members, by digest
    joined: bool = False  # its members belong to the samples of other shards

    def only(self, chosen: Sequence[bool]) -> "ShardScan":
        """With just the samples that `chosen` marks."""
        if all(chosen):
            return self
        members = self.members[np.array(chosen)[self.members["sample"]]]
        members["sample"] = (np.cumsum(chosen) - 1)[members["sample"]]
        fields, members["field"] = np.unique(members["field"], return_inverse=True)
        keys = list(compress(self.keys, chosen))
        digests = set(members["digest"].tolist() if self.stretches else ())
        stretches = {digest: own for digest, own in self.stretches.items() if digest in digests}
        names = [self.fields[i] for i in fields]
        return replace(self, keys=keys, fields=names, members=members, stretches=stretches)

    def without_undecodable(self) -> "ShardScan":
        """With those samples among the faults."""
        out = {fault.key for fault in self.undecodable}
        rest = self.only([key not in out for key in self.keys])
        return replace(rest, faults=self.faults + self.undecodable, undecodable=[])

    def save(self, path: Path) -> None:
        """One line of JSON, then the stretches, then the member table."""
        head = {name: value for name, value in vars(self).items() if name != "members"}
        head["stretches"] = [(digest, len(own)) for digest, own in self.stretches.items()]
        with atomic_write(path) as file:
            file.write(json.dumps(head).encode() + b"\n")
            file.writelines([*self.stretches.values(), self.members.tobytes()])

    @classmethod
    def load(cls, path: Path) -> "ShardScan":
        with path.open("rb") as file:
            head: dict[str, Any] = json.loads(file.readline())
            head["stretches"] = {digest: file.read(size) for digest, size in head["stretches"]}
            table = file.read()
        head["shapes"] = list(map(tuple, head["shapes"]))
        for name in "faults", "undecodable":
            head[name] = [Fault(*fault) for fault in head[name]]
        return cls(**head, members=np.frombuffer(table, MEMBER))


# Gives each shard's URL and scan, as often as it is called.
ShardScans = Callable[[], Iterable[tuple[str, ShardScan]]]


class ScanOptions(NamedTuple):
    """What a user has asked of a scan."""

    split: Split = "first"
    video: bool = False  # whether a video that cannot be read is an error
    columns: tuple[tuple[str, str], ...] = ()  # the extension of each, and its path in the member


def pillow_settings() -> dict[str, float | None]:
    values = {name: getattr(module, name) for name, module in _PILLOW_SETTINGS.items()}
    return {name: np.asarray(value).item() for name, value in values.items()}  # as JSON can hold


def adopt_pillow_settings(settings: dict[str, Any]) -> None:
    """For a scanner process, which must judge an image as its parent would."""
    for name, value in settings.items():
        setattr(_PILLOW_SETTINGS[name], name, value)


def fault_conditions() -> str:
    """A digest of the versions and limits that a fault may be due to."""
    bounds = [limits.MAX_MEMBER_BYTES, limits.MAX_UNZIPPED_BYTES, common.MAX_PIXELS]
    facts = [PIL.__version__, np.__version__, bounds]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:8]
