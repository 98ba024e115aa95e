"""A view of files made into a view of their windows, and the keys that name those."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import Flags, Ints, Runs, Subset, chunks_of
from shardpipe.codecs.window import WINDOW
from shardpipe.errors import ShardpipeError, describe, printable, warn
from shardpipe.manifest.columns import TextValues
from shardpipe.manifest.keys import KeyFilter, KeyIndex, KeyList
from shardpipe.manifest.location import relative
from shardpipe.manifest.read import Manifest
from shardpipe.manifest.view import View
from shardpipe.manifest.windows.cuts import Cuts, ListedCuts, cut_regularly
from shardpipe.manifest.windows.manifest import WindowManifest
from shardpipe.manifest.windows.shapes import cut_shapes
from shardpipe.manifest.windows.stored import FILE
from shardpipe.manifest.windows.tables import cut_by_table
from shardpipe.selection.catalog import catalog_of
from shardpipe.selection.stored import origin_of, store_for
from shardpipe.storage.cache.folder import Cache

MAX_NAMED = 100_000  # of those that are left out; any others are only counted


def cut_view(
    files: View, table: Any = None, length: Any = None, step: Any = None, cache: Cache | None = None
) -> View:
    """The arguments are those of `Dataset.windows`. The `cache` keeps the shapes of very many."""
    if not len(files):
        raise ShardpipeError(f"The view of {files.manifest} has no sample to take windows of.")
    cuts = _choose_cuts(files.manifest, table, length, step)
    runs, is_given = cuts.runs, files.all_flags()
    bad = (every := cuts.find_bad())[runs.spread(is_given, every)]
    good = Subset.of_chunks(len(runs), _mark_good(runs, is_given, bad))
    left_out = _report_left_out(
        files, cuts, np.flatnonzero(is_given & (runs.lengths == 0)), bad, good
    )
    if not cuts.cut_shapes:
        whole = View(files.manifest)
        store = store_for(cache, len(runs), lambda: origin_of(whole), lambda: cuts.name)
        cuts.cut_shapes = store.get("shapes", (), lambda: cut_shapes(files.manifest, cuts))
    manifest, counts = WindowManifest(files.manifest, cuts, left_out), files.counts
    return View(
        manifest,
        good if len(good) < len(manifest) else None,
        manifest.spread_columns(files.added),
        counts and counts._replace(group_of=np.repeat(counts.group_of, runs.lengths)),
        files.own_splits,
        files.own_filters,
        min(len(bad), MAX_NAMED),
    )


def choose_windows(manifest: Manifest, key_filter: KeyFilter) -> tuple[Flags, list[str]]:
    """`KeyFilter.choose`, where a key may be that of a window or of its file."""
    files = manifest.extras.columns[FILE](slice(None))
    assert files.labels is not None
    kept, warnings = key_filter.choose(KeyIndex(_KeysWithFiles(manifest, files.labels)))
    own, by_file = kept[: len(manifest)], kept[len(manifest) :].take(files.values, mode="clip")
    by_file = np.where(files.present, by_file, own)
    return own & by_file if key_filter.keep is None else own | by_file, warnings


def _choose_cuts(files: Manifest, table: Any, length: Any, step: Any) -> Cuts:
    name = printable(str(files))
    if files.extras.windows:
        raise ShardpipeError("These samples are windows already. Call windows() on their files.")
    if catalog_of(files).latents():
        raise ShardpipeError(
            f"The values in {name} were made from whole files. Call windows() on its source, and "
            "precompute those."
        )
    if WINDOW in files.fields:
        raise ShardpipeError(
            f'The samples of {name} have a member ".{WINDOW}", and each window gets one of that '
            "name. Give it another extension in the tars."
        )
    if (table is not None and length is not None) or (step is not None and length is None):
        raise ShardpipeError("windows() takes a table, or length= with or without step=.")
    if isinstance(table, int | float):
        raise ShardpipeError(f"For regular windows, name the argument: windows(length={table}).")
    if length is not None:
        return cut_regularly(files, length, step)
    if table is not None:
        return cut_by_table(files, table)
    if not files.extras.window_list:
        raise ShardpipeError(
            f"{name} lists no windows. Index the tars with --windows json.scenes (windows=), for "
            "a list in each sample's JSON. Or pass a table, or length=5."
        )
    return ListedCuts(files, files.extras.window_list)


def _mark_good(runs: Runs, is_given: Flags, bad: Ints) -> Iterator[Flags]:
    """`CHUNK` at a time: the windows of the given files, but for the bad ones."""
    for some in chunks_of(len(runs)):
        flags = runs.spread(is_given, some)
        flags[bad[slice(*bad.searchsorted([some.start, some.stop]))] - some.start] = False
        yield flags


def _report_left_out(
    files: View, cuts: Cuts, bare: Ints, bad: Ints, good: Subset
) -> list[dict[str, Any]]:
    """Warn of files with no window and of bad windows. Returns them as a manifest lists them."""
    manifest, runs, named = files.manifest, cuts.runs, bad[:MAX_NAMED]
    places = zip(runs.groups(named).tolist(), runs.places(named).tolist(), strict=True)
    windows = [
        (manifest.shard_of(file).url, f"{manifest.key(file)}@{place}", cuts.explain_bad(window))
        for window, (file, place) in zip(named.tolist(), places, strict=True)
    ]
    whole = [
        (manifest.shard_of(file).url, manifest.key(file), cuts.explain_none())
        for file in bare[:MAX_NAMED].tolist()
    ]
    counted = [(len(bad), len(bad) + len(good), "windows"), (len(bare), len(files), "files")]
    lines = [
        f"{count:,} of {total:,} {what} are left out. The first is {describe(*faults[0])}."
        for (count, total, what), faults in zip(counted, (windows, whole), strict=True)
        if faults
    ]
    if not len(good):
        raise ShardpipeError(" ".join(["There is no window.", *lines]))
    for line in lines:
        warn(f"{line} `shardpipe inspect --left-out` lists them all, given the saved view.")
    place = manifest.origin or manifest.path
    return [
        {"shard": relative(url, place), "key": key, "cause": cause}
        for url, key, cause in islice(chain(windows, whole), MAX_NAMED)
    ]


class _KeysWithFiles:
    """The keys of a manifest's windows, and after them those of their files."""

    def __init__(self, windows: Manifest, files: TextValues) -> None:
        self._windows, self._files = windows, KeyList([files.strings.tolist()])

    def __len__(self) -> int:
        return len(self._windows) + len(self._files)

    def keys(self, samples: Ints) -> list[str]:
        count, keys = len(self._windows), np.empty(len(samples), object)
        keys[samples < count] = self._windows.keys(samples[samples < count])
        keys[samples >= count] = self._files.keys(samples[samples >= count] - count)
        return list(keys)

    def key_bytes(self, start: int, stop: int) -> tuple[NDArray[np.uint8], Ints]:
        count = len(self._windows)
        if start >= count:
            return self._files.key_bytes(start - count, stop - count)
        text, ends = self._windows.key_bytes(start, stop)
        more, more_ends = self._files.key_bytes(0, max(0, stop - count))
        return np.concatenate([text, more]), np.concatenate([ends, len(text) + more_ends])
