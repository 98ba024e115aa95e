"""`verify`: what is checked of each member, and the report of all that is damaged."""

from contextlib import closing
from typing import Any, cast

from tqdm import tqdm

from shardpipe.codecs.raster.files import has_bands, read_image
from shardpipe.codecs.table import BYTES, indexed_as, is_spatial
from shardpipe.errors import one_of, whole_number
from shardpipe.inspection import verify as reading
from shardpipe.machine import usable_cores
from shardpipe.manifest.read import Manifest
from shardpipe.manifest.view import HasView, view_of
from shardpipe.storage.address import Location, as_path
from shardpipe.storage.compression import unzip_member
from shardpipe.storage.stretches import Content, LargeMember


def verify(
    source: Location | HasView, *, decode: bool = False, workers: int | None = None
) -> dict[str, Any]:
    """Read every sample of a manifest, and report what is damaged.

    Each member is checked against its checksums, in the shards themselves and never in a copy in
    the cache. The command `shardpipe verify` does the same.

    ```python
    report = sp.verify("train.json", decode=True)
    assert report["ok"], report["faults"]
    ```

    Args:
        source: The path or URL of a manifest, or a `Dataset`, whose whole manifest is checked.
        decode: Also decode every member that has a decoder, and every frame of a video if PyAV is
            installed.
        workers: The number of processes that read. The default is one for each core.

    Returns:
        The report that `--json` prints. Damaged samples and shards are in it, and raise nothing.

    Raises:
        ShardpipeError: If the manifest itself cannot be read, or is damaged.

    | Key | Value |
    |---|---|
    | `ok` | Whether `faults` is empty |
    | `faults` | A dict of `shard`, `key` and `cause` for each. `key` is None for a whole shard. |
    | `samples`, `bytes_read` | The samples that were checked, and the bytes of their good members |
    | `decoded` | `decode`, as it was given |
    | `not_decoded` | With `decode`, the number of members in each field that has no decoder |
    | `lacking` | For each field that some samples lack, how many lack it |
    | `left_out` | What `shardpipe index --skip-bad` has recorded |
    """
    one_of("decode", decode, True, False)
    workers = usable_cores() if workers is None else whole_number("workers", workers, least=1)
    if isinstance(source, HasView):
        manifest = view_of(source).manifest
    else:
        manifest = Manifest(as_path("source", source, "a manifest's path or URL, or a Dataset"))
    report = blank_report(bool(decode))
    report |= {"lacking": _lacking(manifest), "left_out": manifest.head.get("left_out", [])}
    if decode:
        report["not_decoded"] = _without_decoder(manifest)
    faults: dict[reading.Damage, None] = {}  # once each: every task of a lost shard reports it
    with (
        closing(reading.verify(manifest, _decode if decode else None, workers)) as tasks,
        tqdm(total=len(manifest), unit=" samples", leave=False, disable=None) as progress,
    ):
        for done in tasks:
            report["samples"] += done.samples
            report["bytes_read"] += done.bytes_read
            faults |= dict.fromkeys(done.damage)
            progress.update(done.samples)
    return report | {"ok": not faults, "faults": [fault._asdict() for fault in faults]}


def blank_report(decode: bool) -> dict[str, Any]:
    """Before anything is checked."""
    report = {"ok": False, "decoded": decode, "samples": 0, "bytes_read": 0}
    return report | {"lacking": {}, "left_out": []} | ({"not_decoded": {}} if decode else {})


def _decode(extension: str, member: Content) -> None:
    """A large member is decoded by range if a stream would do so, which checks its outline too."""
    if isinstance(member, LargeMember) and member.outline:
        if (codec := indexed_as(extension)).reads_ranges:
            codec.check(cast(bytes, member))
        if codec.has_outline:  # an array's header, which the index has read, is all that can fail
            return
    data = unzip_member(extension, member[:])
    if is_spatial(extension) and has_bands(data):
        read_image(data)
    else:
        indexed_as(extension).check(data)


def _without_decoder(manifest: Manifest) -> dict[str, int]:
    """The number of members of each field that stays bytes."""
    fields = manifest.fields.items()
    return {name: len(field.size) for name, field in fields if indexed_as(name) is BYTES}


def _lacking(manifest: Manifest) -> dict[str, int]:
    """How many samples lack each field."""
    counts = {name: len(manifest) - len(field.size) for name, field in manifest.fields.items()}
    return {name: count for name, count in counts.items() if count}
