"""The files of the output folder: which may be replaced, what must last, and the small records."""

import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from shardpipe.dataset.split import SAME_IMAGE
from shardpipe.errors import ShardpipeError, abridge, log, printable
from shardpipe.manifest.format import ANNOTATION_RECORD
from shardpipe.manifest.overwrite import back_up_manifest, check_replaceable
from shardpipe.manifest.read import Manifest, open_if_sound
from shardpipe.packing.collection import Collection
from shardpipe.storage.files import atomic_write

MANIFESTS = {"train": "manifest.json", "val": "val.json"}
CLASSES = "classes.json"

_OURS = re.compile(
    r"(train|val)-\d{6,}\.tar|(manifest|val|classes|boxes-and-masks)\.json"
    r"|(manifest|val)\.[0-9a-f]{8}\.tables"
)


def check_free(folder: Path, overwrite: bool, needed: set[Path]) -> None:
    """`needed` are files of the source, which not even `overwrite` may replace."""
    if folder.exists() and not folder.is_dir():
        raise ShardpipeError(
            f"The output must be a folder, and {printable(str(folder))} is a file."
        )
    present = find_packed(folder)
    if any(path.resolve() in needed for path in present):
        raise ShardpipeError(
            "The output would replace the source's own shards or annotations. Pick another folder."
        )
    for name in MANIFESTS.values():
        check_replaceable(folder / name)
    if (folder / CLASSES).exists() and {path.suffix for path in present}.isdisjoint(
        (".tar", ".tables")
    ):
        raise ShardpipeError(
            printable(f"{folder / CLASSES} is of no earlier run, and would be lost. Move it away.")
        )
    if present and not overwrite:
        names = abridge([path.name for path in present], 3)
        raise ShardpipeError(
            f"{printable(str(folder))} already holds {names}. Pick another folder, or pass "
            "--overwrite to replace them."
        )


def keep_what_lasts(folder: Path, new: Path) -> None:
    """Before the manifests in the folder `new` replace those of an earlier run."""
    for name in MANIFESTS.values():
        _keep_of_manifest(
            folder / name, new / (name if (new / name).exists() else MANIFESTS["train"])
        )


def write_records(folder: Path, collection: Collection) -> None:
    """The small files that lie beside the manifests."""
    if collection.classes:
        (folder / CLASSES).write_text(json.dumps(collection.classes, indent=0) + "\n")
    if collection.box_classes or collection.masks:
        record = {"box_classes": collection.box_classes, "masks": sorted(collection.masks)}
        (folder / ANNOTATION_RECORD).write_text(json.dumps(record, indent=1) + "\n")


def read_annotation_record(manifest: Path, collection: Collection) -> None:
    """Shards that are packed again keep the names of their boxes' classes."""
    path = manifest.with_name(ANNOTATION_RECORD)
    if not path.is_file():
        return
    try:
        record = json.loads(path.read_bytes())
        names = {int(number): str(name) for number, name in record["box_classes"].items()}
    except (AttributeError, LookupError, TypeError, ValueError):
        raise ShardpipeError(
            f"{printable(str(path))} is not as `pack` wrote it. Correct it, or remove it."
        ) from None
    collection.box_classes = names


def _keep_of_manifest(path: Path, new: Path) -> None:
    """Before `new` replaces the manifest at `path`, which is of no use without its shards."""
    if not (old := open_if_sound(path)):
        return
    replaced = {file.resolve() for file in find_packed(path.parent)}
    if replaced.isdisjoint(Path(shard.url).resolve() for shard in old.shards):
        back_up_manifest(path, new)
    elif lost := sorted(old.extras.columns.keys() - {SAME_IMAGE, *Manifest(new).extras.columns}):
        lines = _as_json_lines(old, lost)
        table = path.with_suffix(f".{hashlib.sha256(lines).hexdigest()[:8]}.columns.jsonl")
        with atomic_write(table) as file:
            file.write(lines)
        log.info(
            printable(
                f"Saved the column(s) {abridge(lost)} of the earlier {path} as {table}, which "
                "`shardpipe index --table` joins by key. Its shards are replaced."
            )
        )


def _as_json_lines(manifest: Manifest, columns: list[str]) -> bytes:
    rows = [{"key": key} for key in manifest.keys(np.arange(len(manifest)))]
    for name in columns:
        cells = manifest.extras.columns[name](slice(None))
        values = cells.array(cells.present).tolist()
        for number, value in zip(np.flatnonzero(cells.present).tolist(), values, strict=True):
            rows[number]["key_" if name == "key" else name] = value
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def find_packed(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if _OURS.fullmatch(path.name))


def files_in_order(names: Iterable[str]) -> list[str]:
    """With the manifests last."""
    return sorted(names, key=lambda name: (name in MANIFESTS.values(), name == MANIFESTS["train"]))
