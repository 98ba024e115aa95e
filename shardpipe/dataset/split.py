"""Holds out a share of a view, so that no image is on both sides.

A sample's side is a hash of the seed and of its group: its key, the key that `pack` recorded for
all samples with its image, or its value in a column. A window goes by the key of its file. None of
these hashes ever changes.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import compress, groupby
from operator import itemgetter

import numpy as np

from shardpipe.arrays import Flags, Ints
from shardpipe.errors import ShardpipeError, printable
from shardpipe.manifest.columns import Cells, Column, Piece, assemble
from shardpipe.manifest.fingerprints import size_and_crc
from shardpipe.manifest.indexing.shard_scan import ShardScans
from shardpipe.manifest.keys import Hashes, hash_keys, hash_mix, key_hashes
from shardpipe.manifest.main_image import Extensions, Presence, main_members
from shardpipe.manifest.read import Manifest, Roles
from shardpipe.manifest.view import View
from shardpipe.manifest.windows.stored import FILE
from shardpipe.plan.draws import derive, draws
from shardpipe.storage.shard import Extent, checksums

SAME_IMAGE = "__image__"  # a column: for samples that share an image, the hash of their first key
_UNLIKELY = 1e-6  # how often a view that was never split may be taken for one side of a split


def split_view(
    view: View, share: float, seed: int | None, by: str | None, read: Callable[[Extent], bytes]
) -> tuple[View, View]:
    """(The rest, the share). `read` is for the images of a manifest that has no digests."""
    lots = draws(derive("split", seed or 0), _hash_groups(view, by))
    if seed is None and ((by or "key") in view.splits or _is_one_side(lots)):
        raise ShardpipeError(
            "These samples are one side of an earlier split with the default seed, which would "
            "draw the same lots again and hold out the wrong share. Pass another, as seed=1."
        )
    held = lots < np.uint64(share * 2**64)
    if by is None and (leak := next(_find_leaks(view, held, read), None)):
        first, second = map(view.manifest.name_of, leak)
        raise ShardpipeError(
            f"This split would put one image on both sides: {first} and {second}. Pass "
            'by="image" to keep equal images together, by=COLUMN for groups of your own, or '
            'by="key" to split as before, by the key alone.'
        )
    if not seed:
        view = replace(view, own_splits=(*view.own_splits, by or "key"))
    return view.only(view.by_number(~held)), view.only(view.by_number(held))


def mark_shared_images(scans: ShardScans, roles: Roles) -> dict[str, Column]:
    """For a new manifest: the column that keeps samples with one image together, if it has any."""

    def samples() -> Iterator[dict[str, int]]:
        """Each one's digests, by extension."""
        for _, scan in scans():
            rows = scan.members[["sample", "field", "digest"]].tolist()
            for _, members in groupby(rows, itemgetter(0)):
                yield {scan.fields[field]: digest for _, field, digest in members}

    main = main_members(Presence.of_samples(Counter(map(frozenset, samples()))), but=roles)
    found = (next((own[e] for e in main if e in own), 0) for own in samples())
    digests = np.fromiter(found, np.uint64)
    repeated = np.sort(digests)
    repeated = np.unique(repeated[1:][(repeated[1:] == repeated[:-1]) & (repeated[1:] != 0)])
    if not len(repeated):
        return {}
    is_shared = repeated.take(repeated.searchsorted(digests), mode="clip") == digests
    groups = repeated.searchsorted(digests[shared := np.flatnonzero(is_shared)])
    keys = (key for _, scan in scans() for key in scan.keys)
    firsts: dict[int, str] = {}
    for group, key in zip(map(int, groups), compress(keys, is_shared), strict=True):
        firsts[group] = min(key, firsts.get(group, key))
    hashes = hash_keys([firsts[group] for group in range(len(repeated))])[groups]
    piece = Piece(shared, Cells("number", hashes, np.ones(len(shared), np.bool_)), str)
    return {SAME_IMAGE: assemble(SAME_IMAGE, len(digests), [piece])}


def _hash_groups(view: View, by: str | None) -> Hashes:
    """[index]: a hash that is the same for samples that go together."""
    if by not in (None, "key") and (by != "image" or by in view.columns):
        return _hash_values(view.filled_cells(by))
    hashes = _hash_keys_of_files(view)
    if by == "image":
        images = _image_hashes(view)
        return np.where(images != 0, images, hashes)
    if by is None and SAME_IMAGE in view.columns:
        cells = view.cells(SAME_IMAGE)
        hashes[cells.present] = cells.values[cells.present]
    return hashes


def _hash_keys_of_files(view: View) -> Hashes:
    """[index]: of a window's file, or else of the sample itself."""
    files = view.cells(FILE) if view.manifest.extras.windows else None
    if files and files.present.all():
        return _hash_values(files)
    hashes = view.by_index(np.concatenate(list(key_hashes(view.manifest))))
    if files and files.present.any():
        hashes[files.present] = _hash_values(files._replace(values=files.values[files.present]))
    return hashes


def _hash_values(cells: Cells) -> Hashes:
    """The same for a value, whatever type its column is stored in."""
    if cells.labels is not None:
        return hash_keys(cells.labels.strings.tolist()).take(cells.values)
    values = cells.values
    if values.dtype.kind == "f":
        values = values.astype(np.float64)
        is_whole = (values == np.floor(values)) & (np.abs(values) < 2**63)
        whole = np.where(is_whole, values, 0).astype(np.int64)
        values = np.where(is_whole, whole, values.view(np.int64))
    return hash_mix(np.zeros(len(values), np.uint64), values)


def _main_members(manifest: Manifest) -> Extensions:
    return main_members(Presence.of_manifest(manifest), but=manifest.roles)


def _image_hashes(view: View) -> Hashes:
    """[index]: the size and CRC-32 of the main image or video, which all manifests have, or 0."""
    hashes = np.zeros(len(view.manifest), np.uint64)
    for extension in reversed(_main_members(view.manifest)):
        field = view.manifest.fields[extension]
        content = size_and_crc(field, slice(None))
        hashes[slice(None) if field.sample is None else field.sample] = content
    return view.by_index(hashes)


def _is_one_side(lots: Hashes) -> bool:
    """Whether no lot is low, or none is high. So a side is known even if it was packed again."""
    if not len(lots):
        return False
    reach = math.log(min(2**64 - int(lots.min()), int(lots.max()) + 1) / 2**64)
    limit = math.log(_UNLIKELY)
    return len(lots) * reach < limit and len(np.unique(lots)) * reach < limit


def _find_leaks(
    view: View, held: Flags, read: Callable[[Extent], bytes]
) -> Iterator[tuple[int, int]]:
    """Pairs of samples with one image and different sides."""
    images, members = _image_hashes(view), _main_members(view.manifest)
    suspects = np.flatnonzero(np.isin(images, np.intersect1d(images[held], images[~held])))
    suspects = suspects[images[suspects] != 0]
    suspects = suspects[np.argsort(images[suspects], kind="stable")]

    def digest_of(sample: Ints) -> int:
        (extent,) = map(Extent, *view.manifest.members(members, sample)[1])
        try:
            return extent.digest or checksums([read(extent)])[1]
        except (ShardpipeError, ValueError) as error:
            raise ShardpipeError(
                printable(
                    f"{view.manifest.name_of(sample[0])} may share its image with a sample on the "
                    f'other side, and cannot be read: {error} Pass by="image" or by="key".'
                )
            ) from None

    seen: dict[int, tuple[bool, int]] = {}
    for side, sample in zip(held[suspects], view.numbers(suspects)[:, None], strict=True):
        first_side, first = seen.setdefault(digest_of(sample), (side, int(sample[0])))
        if first_side != side:
            yield first, int(sample[0])
