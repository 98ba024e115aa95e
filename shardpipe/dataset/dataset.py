"""`Dataset`: its methods, how it is saved as a manifest, and what it prints."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from html import escape
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch.utils.data
from numpy.typing import ArrayLike, NDArray

from shardpipe.arrays import tally
from shardpipe.dataset.condition import filter_view
from shardpipe.dataset.samples import SampleReader
from shardpipe.dataset.split import split_view
from shardpipe.dataset.weights import balance_view, check_per_sample, repeat_view
from shardpipe.dataset.windows import choose_windows, cut_view
from shardpipe.errors import ShardpipeError, abridge, one_of, printable, warn, whole_number
from shardpipe.manifest.columns import BUILT_IN, Piece, assemble
from shardpipe.manifest.format import Extras, Parent
from shardpipe.manifest.keys import KeyFilter, Keys, read_keys
from shardpipe.manifest.read import Manifest
from shardpipe.manifest.source import open_source
from shardpipe.manifest.view import HasView, View, refuse_pair
from shardpipe.manifest.windows.manifest import WindowManifest
from shardpipe.manifest.windows.stored import FILE, gather_windows
from shardpipe.manifest.write import destination, local_or_uploaded, rewrite
from shardpipe.plan.store import Value
from shardpipe.selection.sources import Mix, Timeline
from shardpipe.selection.stored import derived
from shardpipe.storage.address import Address, Location, Locations, safe_repr
from shardpipe.storage.options import Remote, StorageOptions

_ROWS, _COLUMNS, _CELL = 5, 12, 40  # the most in a notebook's table, and characters in a cell


class Dataset(HasView, torch.utils.data.Dataset[dict[str, Any]]):
    """The samples of a manifest, to filter, split, weigh and look at.

    A dataset never changes. Each method returns a new view of the same manifest, so calls chain,
    and no shard is rewritten. A view goes wherever a source does: into both streams, a `Mix` and a
    `Timeline`. A saved state knows a view by the samples and repeats that it selects, however you
    wrote the filter.

    ```python
    data = sp.Dataset("laion.json")
    train, val = data.where("aesthetic > 5.5 and width >= 512").split(0.01)
    stream = sp.TrainStream(train.balance("source"), batch_size=32, buckets=512)
    ```

    `len(data)` counts the samples, `data[17]` and `data["key"]` give one of them, and
    `"key" in data` looks for one. So it also works in torch's own `DataLoader`.

    Args:
        source: A manifest, in which case no shard is opened, or tars as a stream takes them.
        video: When `source` is tars, make a video that cannot be read an error, as
            `shardpipe index --video` does.
        cache_dir: The folder for copies of remote manifests, indexes of tars and unpacked shards.
            The default is `$SHARDPIPE_CACHE`, or else the user's cache folder.
        cache_size: The most bytes that this folder may hold, as for a stream.
        remote: How remote shards are reached, such as by signed URLs.
    """

    def __init__(
        self,
        source: Locations,
        *,
        video: bool = False,
        cache_dir: Location | None = None,
        cache_size: int | None = None,
        remote: Remote = Remote(),  # noqa: B008 (it is frozen)
    ) -> None:
        if isinstance(source, Mix | Timeline | Dataset):
            raise ShardpipeError(
                f"A Dataset is made from one manifest, or from tars, not a {type(source).__name__}."
            )
        refuse_pair(source)
        storage = StorageOptions(cache_dir, cache_size, remote)
        one_of("video", video, True, False)
        source = list(source) if isinstance(source, Iterator) else source
        manifest = open_source(source, storage, video=bool(video))
        self._view, self._reader = View(manifest), SampleReader(manifest, storage.cache)

    def __len__(self) -> int:
        return len(self._view)

    def __getitem__(self, index: int | str) -> dict[str, Any]:
        """Read one sample, as a dict of all its members, decoded at their own size.

        Args:
            index: The sample's position in this view, or its key.

        Images come as RGB, but masks and depth maps that `pack` has recorded keep their values.
        Boxes are as they are stored, videos stay bytes, and sizes are tuples. A key that several
        samples have is refused. The first look-up by key builds an index of 8 bytes a sample in
        that process. A sample in a remote shard costs a request for each of its members.

        A tile has its own part of each array and image. A window in time has the bytes of its whole
        video or recording, and says where it lies under `window`.
        """
        return self._reader.sample(self._reader.number(self._view, index))

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and bool(len(self._reader.with_key(self._view, key)))

    def __repr__(self) -> str:
        return _describe(self._view)

    def _repr_html_(self) -> str:
        return _as_html(self._view)

    @property
    def fields(self) -> list[str]:
        """The extensions of the manifest's members, such as `jpg` and `txt`."""
        return sorted(self._view.manifest.fields)

    @property
    def columns(self) -> list[str]:
        """The names that `column`, `where`, `split`, `repeat` and `balance` take.

        Every manifest has `width` and `height`, the upright size of the video or main image, and
        `bytes`, which counts all members. Where there are videos it has `frames`, `fps` and
        `seconds` too, for which an image has 1, 0 and 0. `checksum` is the same for samples with
        the same video, main image or recording, or else with the same members. Other columns come
        from `shardpipe index` with `--column` or `--table`, from `pack`, from a `Writer`, from
        `precompute` and from `with_column`.
        """
        return sorted(self._view.columns)

    def keys(self) -> list[str]:
        """Return each sample's key, which is its members' path without the extension."""
        view = self._view
        pairs = zip(view.spans(), view.flags(), strict=True)
        chunks = (view.manifest.keys(span.start + np.flatnonzero(flags)) for span, flags in pairs)
        return [key for chunk in chunks for key in chunk]

    def column(self, name: str) -> NDArray[Any]:
        """Return a column as a NumPy array, with a value for each sample in the view's order.

        Args:
            name: One of `columns`.

        A missing text is None, and any other missing value is NaN. So whole numbers with a gap come
        as floats or, if floats would round them, as Python objects.
        """
        return self._view.cells(name).array()

    def with_column(self, name: str, values: ArrayLike) -> "Dataset":
        """Return a view with one more column.

        Args:
            name: Any text but `width`, `height` and `bytes`. A column of that name is replaced.
            values: One value for each sample, in a list, an array, a tensor, or a pandas or Arrow
                column. Each is a number, a boolean or a text of up to 255 bytes, and None or NaN
                marks a missing one.

        All values must be of one kind. Whole numbers of up to 64 bits stay exact, and a column that
        would round one is refused. Dates become text in ISO form. A new column does not change the
        dataset for a saved state.
        """
        if not isinstance(name, str) or not name or name in BUILT_IN:
            raise ShardpipeError(
                f"A column's name is any text but {', '.join(BUILT_IN)}, not {safe_repr(name)}."
            )
        view = self._view
        if name == FILE and view.manifest.extras.windows:
            raise ShardpipeError(
                f'"{FILE}" keeps the windows of a file together. Use another name.'
            )
        where = slice(None) if view.samples is None else np.asarray(view.samples)
        piece = Piece(where, check_per_sample(view, name, values), view.name_at)
        column = assemble(name, len(view.manifest), [piece])
        return self._with_view(replace(view, added={**view.added, name: column}))

    def windows(
        self,
        table: Mapping[str, ArrayLike] | Locations | None = None,
        *,
        length: float | Sequence[int | None] | None = None,
        step: float | Sequence[int | None] | None = None,
    ) -> "Dataset":
        """Return a dataset in which each window of a video, recording or array is a sample.

        ```python
        scenes = films.windows()  # those of `shardpipe index --windows json.scenes`
        segments = talks.windows({"key": keys, "start": starts, "end": ends, "text": texts})
        steps = episodes.windows(length=2, step=0.5)
        tiles = scans.windows(length=(128, 128, 128), step=(64, 64, 64))
        ```

        Args:
            table: A row for each window, with its sample's `key`, and with `start` and `end` in
                seconds or `start_frame` and `end_frame`. It is a dict of sequences, a pandas or
                Arrow table, or Parquet, CSV or JSON Lines files.
            length: For regular windows, their seconds. A remainder gets a last, overlapping window
                of full length, unless it is under 50 ms and no frame begins in it. A shorter file
                is one window. A tuple gives tiles of an `Array`, in its elements. The shorter end
                axis of an array is taken for its channels, unless you mark them with None, as in
                `(None, 64, 64, 64)`.
            step: From the start of one regular window to the next. The default is `length`.

        Ends are exclusive, and a window has the frames that begin inside it. `Video`, `Audio` and
        `Array` fields give only that part. Any other field gives the file's whole member.

        A window's key is `KEY@N`, where N is its place in its file's list, from 0. It has its
        file's members, columns and repeats, and the member `window`: its item or row, as JSON. Its
        own columns are `file` (the file's key), `start`, `end`, `seconds`, `frames`, and a table's
        numbers and short texts. A tile has `file`, and `start_0`, `end_0` and so on for each axis.
        A file's column of one of those names becomes `file_NAME`.

        Windows are shuffled singly. `split` keeps those of one file on one side, and `keep` and
        `exclude` also take a file's key.

        A window that is empty, reversed or outside its file is left out with a warning, and so is
        a file that has none. An end in seconds that is late by up to a frame, or 50 ms, is taken
        for the end of the file.
        """
        other = self._with_view(cut_view(self._view, table, length, step, self._reader.cache))
        other._reader = self._reader.for_manifest(other._view.manifest)
        return other

    def where(self, condition: str | ArrayLike) -> "Dataset":
        """Return the samples that meet a condition.

        ```python
        good = data.where("score > 5 and lang in ['en', 'de']")
        wide = data.where(data.column("width") / data.column("height") > 1.5)
        ```

        Args:
            condition: A condition as text, or a boolean array with a value for each sample.

        A condition compares columns with constants or with each other by `==`, `!=`, `<`, `<=`,
        `>`, `>=`, `in` and `not in`. It joins comparisons with `and`, `or`, `not` and brackets. A
        boolean column may stand alone. Put text in quotes, and a name with spaces in backticks.
        `has('txt')` holds for the samples with that member, and `has('jpg;png')` for those with
        either. The text is parsed and never run, so use an array for arithmetic.

        A missing value fails every comparison, even `!=`. So `not watermark > 0.5` keeps the
        samples that have no score, while `watermark <= 0.5` drops them. `watermark is None` finds
        them.

        Dates in ISO form compare as moments, as in `taken >= '2024-01-31 18:30'`. A date alone is
        its midnight, and a time with no zone is compared with each sample's clock time. Other
        dates, and numbers that are stored as text, have no order: convert them with `with_column`.
        """
        view = self._view
        if isinstance(condition, str):
            return self._with_view(self._derived(filter_view, condition))
        kind, values, present, _ = check_per_sample(view, "A condition that is not text", condition)
        if kind != "boolean" and len(view):
            raise ShardpipeError(
                f"where() takes text, or an array of True and False, not one of {kind}s."
            )
        return self._with_view(view.only(view.by_number(present & (values != 0))))

    def keep(self, keys: Keys, *, missing_ok: bool = False) -> "Dataset":
        """Return the samples that have one of these keys.

        Args:
            keys: A list of keys, or the path or URL of a UTF-8 text file with one on each line.
            missing_ok: Accept the list as it is, however few of its keys are in the manifest.

        The list may name samples that the manifest lacks, and a warning counts those. It is refused
        if no key matches, or if one only resembles a key, as the file name `00017.jpg` does.

        A leading `./` is ignored. A key that no sample has as it is spelt gets back the leading
        zeros that a spreadsheet dropped, and its accents may be composed either way.
        """
        return self._filter(KeyFilter(read_keys("keys", keys), set(), missing_ok))

    def exclude(self, keys: Keys, *, missing_ok: bool = False) -> "Dataset":
        """Return the samples that have none of these keys, which are matched as in `keep`.

        Args:
            keys: A list of keys, or the path or URL of a UTF-8 text file with one on each line.
            missing_ok: Accept the list as it is, however few of its keys are in the manifest.
        """
        return self._filter(KeyFilter(None, read_keys("keys", keys), missing_ok))

    def split(
        self, share: float, seed: int | None = None, *, by: str | None = None
    ) -> "tuple[Dataset, Dataset]":
        """Hold out a share of the samples, as for validation.

        ```python
        train, val = data.split(0.1)
        train, test = train.split(0.1, seed=1)
        ```

        Args:
            share: The share to hold out, between 0 and 1. It is met only on average, so a rare
                class may have no sample on one side.
            seed: Picks another split. The default is 0. To split one side again, pass another
                number: the default would make the same draws again, and is refused.
            by: What stays on one side. A column's name keeps equal values together, such as those
                of one patient. `"image"` keeps the samples whose main image or video is the same
                file, unless a column has that name. `"key"` keeps only equal keys together.

        Returns:
            Two views: the rest, and the samples that are held out.

        By default a sample's side depends only on its key and the seed, so it keeps that side when
        you add shards or change a filter. Samples that `pack` found to share an image, such as the
        captions of one photo, stay together through the column `__image__`. Any other split that
        would put one image or video on both sides is refused, unless you pass `by`. Only exact
        copies are found. For near duplicates, split by a column of clusters.
        """
        if isinstance(share, bool) or not isinstance(share, Real) or not 0 < float(share) < 1:
            raise ShardpipeError(f"share must be between 0 and 1, as 0.01, not {safe_repr(share)}.")
        if not isinstance(by, str | None):
            raise ShardpipeError(f'by is a column\'s name, "image" or "key", not {safe_repr(by)}.')
        seed = None if seed is None else whole_number("seed", seed)
        split = partial(split_view, read=self._reader.read)
        rest, held = self._derived(split, float(share), seed, by)
        return self._with_view(rest), self._with_view(held)

    def repeat(self, counts: float | str | ArrayLike) -> "Dataset":
        """Return a view in which training visits each sample so many times an epoch.

        Args:
            counts: One number for all samples, an array with a number for each, or the name of a
                column. A count of 0 keeps a sample out of training.

        Fractions are met over the epochs, which may then differ a little in length: no sample is
        ever a whole visit from its due. A second `repeat` multiplies the counts. `len`, indexing
        and validation ignore repeats. In a `Mix`, a view's epoch is one cycle of that source.

        Each visit has its own crop, flip and random numbers. A sample is not twice in a batch as
        long as its bucket has at least as many batches as it has visits. An epoch of over 16,384
        visits ensures that only within each span of the shuffle, and `Packs` only within each pack.
        With counts that vary from sample to sample, planning takes about as long as with
        `shuffle="full"`.
        """
        return self._with_view(self._derived(repeat_view, counts))

    def balance(self, name: str) -> "Dataset":
        """Return a view with repeats that give each value of a column an equal share of an epoch.

        Args:
            name: A column in which every sample has a value, such as the class.

        An epoch still has `len(data)` visits, and each class has its share of them to within one.
        A small class is repeated. A large one is thinned, and all of its samples come in turn over
        the epochs. Counts from an earlier `repeat` keep their proportions within a class. Call
        `balance` after your filters, because a later filter leaves each sample's count as it is.
        """
        return self._with_view(self._derived(balance_view, name))

    def save(self, path: Location) -> Path | str:
        """Write the view as a manifest, with its columns and repeats. No shard is copied.

        Args:
            path: A `.json` file, on a disk or in a store. Its `.tables` file is written beside it.

        Returns:
            The manifest's path or URL. Every command takes it, and a state that was saved with this
            view resumes with it.

        A view cannot replace the manifest that it leaves samples out of, nor a file that is no
        manifest. Any other manifest of that name stays beside the new one if it has other samples
        or values, as with `build_manifest`.
        """
        return _save(self._view, path)

    def _with_view(self, view: View) -> "Dataset":
        other = copy.copy(self)
        other._view = view
        return other

    def _derived(self, make: Callable[..., Value], *arguments: object) -> Value:
        """For a large manifest, one rank of a machine does the work, and only in the first run."""
        return derived(self._view, self._reader.cache, make, *arguments)

    def _filter(self, key_filter: KeyFilter) -> "Dataset":
        one_of("missing_ok", key_filter.missing_ok, True, False)
        if self._view.manifest.extras.windows:
            kept, warnings = choose_windows(self._view.manifest, key_filter)
        else:
            kept, warnings = key_filter.choose(self._reader.key_index())
        for warning in warnings:
            warn(warning)
        return self._with_view(self._view.only(kept))


def _save(view: View, output: Location) -> Path | str:
    path, origin = destination("path", output)
    if not len(view):
        raise ShardpipeError("The view has no sample, and a manifest needs one.")
    kept = None if view.samples is None else view.all_flags()
    is_cut = isinstance(view.manifest, WindowManifest)
    if (is_cut or kept is not None) and _is_at(view.manifest, path, origin):
        raise ShardpipeError(
            f"{view.manifest} is the manifest that this view is of, and would lose the other "
            "samples. Save the view under another name."
        )
    chosen_by = {"splits": view.splits, "filtered_by": sorted(view.filtered_by)}
    entries: dict[str, Any] = {name: entry for name, entry in chosen_by.items() if entry}
    if view.bad_windows:  # those are named instead
        entries["excluded"] = view.manifest.head.get("excluded", 0) - view.bad_windows
    with local_or_uploaded(path, origin) as local:
        rewrite(view.manifest, kept, _own_extras(view), local, origin, **entries)
    return origin or path


def _is_at(manifest: Manifest, path: Path, origin: Address | None) -> bool:
    if origin or manifest.origin:
        return origin == manifest.origin
    with suppress(OSError):  # one of them is not there
        return path.samefile(manifest.path)
    return False


def _own_extras(view: View) -> Extras:
    """Its columns, counts and parent, for its own samples alone."""
    manifest, counts = view.manifest, view.counts
    stored, parent = manifest.extras.columns, manifest.extras.parent
    columns = {**stored, **view.added}
    if counts and not (counts.rates == 1).all():
        counts = counts._replace(group_of=view.by_index(counts.group_of))
    else:
        counts = None
    if view.samples is None and not isinstance(manifest, WindowManifest):
        return manifest.extras._replace(columns=columns, counts=counts)
    for name in columns:  # anew, so that no text of a sample that is left out is kept
        piece = Piece(slice(None), view.cells(name), view.name_at)
        columns[name] = assemble(name, len(view), [piece])
    numbers = np.arange(len(view)) if view.samples is None else np.asarray(view.samples)
    if parent:
        parent = parent._replace(numbers=view.by_index(parent.numbers))
    elif view.samples is not None:
        parent = Parent(manifest.dataset, len(manifest), numbers)
    windows = gather_windows([(manifest.extras.windows, numbers.astype(np.int64))])
    listed = manifest.extras.window_list
    return Extras(columns, counts, parent, windows, listed and listed.of_samples(view.all_flags()))


def _describe(view: View) -> str:
    fields, columns = abridge(sorted(view.manifest.fields)), abridge(sorted(view.columns), 20)
    return f"<{_heading(view)}; fields: {fields}; columns: {columns}>"


def _as_html(view: View) -> str:
    """It reads no shard, and no more than the columns of its first few samples."""
    samples, names = view.numbers(np.arange(min(_ROWS, len(view)))), sorted(view.columns)[:_COLUMNS]
    columns = [view.columns[name](samples).array().tolist() for name in names]
    rows = zip(view.manifest.keys(samples), *columns, strict=True)
    lines = [_html_row("th", ("key", *names)), *(_html_row("td", row) for row in rows)]
    return f"<p>{escape(_describe(view)[1:-1])}</p><table>{''.join(lines)}</table>"


def _heading(view: View) -> str:
    manifest = view.manifest
    heading = f"Dataset of {len(view):,}"
    heading += f" of the {len(manifest):,}" * (len(view) < len(manifest))
    heading += " windows" if manifest.extras.windows else " samples"
    heading += f" in {printable(str(manifest))}"
    if counts := view.counts:
        visits = tally(view.by_index(counts.group_of), len(counts.rates)) @ counts.rates
        heading += f", with {visits:,.0f} visits an epoch"
    return heading


def _html_row(tag: str, values: tuple[object, ...]) -> str:
    return (
        f"<tr>{''.join(f'<{tag}>{escape(_format_cell(value))}</{tag}>' for value in values)}</tr>"
    )


def _format_cell(value: object) -> str:
    if value is None or value != value:
        return ""
    return f"{value:.6g}" if isinstance(value, float) else printable(str(value))[:_CELL]
