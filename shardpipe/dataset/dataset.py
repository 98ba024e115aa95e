"""The samples of a manifest, to choose from, weigh and look at.

What a dataset prints. It reads no shard, and no more than its first few samples' columns.
"""

import copy
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from html import escape
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch.utils.data
from numpy.typing import ArrayLike, NDArray

from shardpipe.arrays import tally
from shardpipe.dataset.samples import SampleReader
from shardpipe.dataset.split import split_view
from shardpipe.dataset.view import HasView, View, refuse_pair
from shardpipe.dataset.weights import balanced, per_sample, repeated
from shardpipe.errors import ShardpipeError, abridge, one_of, printable, warn, whole_number
from shardpipe.manifest.columns import BUILT_IN, Piece, assemble
from shardpipe.manifest.format import Extras, Parent
from shardpipe.manifest.indexing.build import open_source
from shardpipe.manifest.indexing.key_lists import KeyFilter, Keys, read_keys
from shardpipe.manifest.read import Manifest
from shardpipe.manifest.write import destination, local_or_uploaded, rewrite
from shardpipe.selection.sources import Mix, Timeline
from shardpipe.storage.access import Remote
from shardpipe.storage.address import Address
from shardpipe.storage.locations.expand import Location, Locations, shown


def save(view: View, output: Location) -> Path | str:
    path, origin = destination("path", output)
    if not len(view):
        raise ShardpipeError("The view has no sample, and a manifest needs one.")
    kept = None if view.samples is None else view.all_flags()
    if kept is not None and _is_at(view.manifest, path, origin):
        raise ShardpipeError(
            f"{view.manifest} is the manifest that this view is of, and would lose the other "
            "samples. Save the view under another name."
        )
    records = {"splits": view.splits} if view.splits else {}
    with local_or_uploaded(path, origin) as local:
        rewrite(view.manifest, kept, _extras(view), local, origin, **records)
    return origin or path


def _is_at(manifest: Manifest, path: Path, origin: Address | None) -> bool:
    if origin or manifest.origin:
        return origin == manifest.origin
    with suppress(OSError):  # one of them is not there
        return path.samefile(manifest.path)
    return False


def _extras(view: View) -> Extras:
    """Its columns, counts and parent, for its own samples alone."""
    manifest, counts = view.manifest, view.counts
    stored, _, parent = manifest.extras
    columns = {**stored, **view.added}
    if counts and not (counts.rates == 1).all():
        counts = counts._replace(group_of=view.by_index(counts.group_of))
    else:
        counts = None
    if view.samples is None:
        return Extras(columns, counts, parent)
    for name in columns:  # anew, so that no text of a sample that is left out is kept
        piece = Piece(slice(None), view.cells(name), view.name_at)
        columns[name] = assemble(name, len(view), [piece])
    if parent:
        return Extras(columns, counts, parent._replace(numbers=view.by_index(parent.numbers)))
    numbers = np.asarray(view.samples)
    return Extras(columns, counts, Parent(manifest.dataset, len(manifest), numbers))


class Dataset(HasView, torch.utils.data.Dataset[dict[str, Any]]):
    """The samples of a manifest. Each method returns a new view, and none changes a shard.

        data = Dataset("laion.json")
        train, val = data.where("aesthetic > 5.5 and width >= 512").split(0.01)
        stream = TrainStream(train.balance("source"), batch_size=32, buckets=512)

    A view goes wherever a source does. `data[17]` and `data["key"]` give one decoded sample at its
    own size, so it is a map-style torch dataset too.

    Args:
        source: A manifest, which opens no shard, or tars as a stream takes them.
        video: For tars: refuse a clip that cannot be read, as `shardpipe index --video` does.
        cache_dir, cache_size, remote: As for a stream.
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
        if not isinstance(remote, Remote):
            raise ShardpipeError(f"remote must be a Remote, not a {type(remote).__name__}.")
        one_of("video", video, True, False)
        source = list(source) if isinstance(source, Iterator) else source
        manifest = open_source(source, cache_dir, remote.urls, False, cache_size, bool(video))
        self._view, self._reader = View(manifest), SampleReader(manifest, cache_dir, cache_size)

    def __len__(self) -> int:
        return len(self._view)

    def __getitem__(self, index: int | str) -> dict[str, Any]:
        return self._reader.sample(self._reader.number(self._view, index))

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and bool(len(self._reader.with_key(self._view, key)))

    def __repr__(self) -> str:
        return text(self._view)

    def _repr_html_(self) -> str:
        return html(self._view)

    @property
    def fields(self) -> list[str]:
        """The extensions of the manifest's members."""
        return sorted(self._view.manifest.fields)

    @property
    def columns(self) -> list[str]:
        """The names that `column`, `where`, `repeat` and `balance` take."""
        return sorted(self._view.columns)

    def keys(self) -> list[str]:
        """The key of each sample."""
        view = self._view
        pairs = zip(view.spans(), view.flags(), strict=True)
        chunks = (view.manifest.keys(span.start + np.flatnonzero(flags)) for span, flags in pairs)
        return [key for chunk in chunks for key in chunk]

    def column(self, name: str) -> NDArray[Any]:
        """A value for each sample. Gaps are None in text, and else NaN.

        Whole numbers with a gap come as floats or, if those would round them, as Python's own.
        """
        return self._view.cells(name).array()

    def with_column(self, name: str, values: ArrayLike) -> "Dataset":
        """With one more column: a number, boolean or short text for each sample, or None."""
        if not isinstance(name, str) or not name or name in BUILT_IN:
            raise ShardpipeError(
                f"A column's name is any text but {', '.join(BUILT_IN)}, not {shown(name)}."
            )
        view = self._view
        where = slice(None) if view.samples is None else np.asarray(view.samples)
        piece = Piece(where, per_sample(view, name, values), view.name_at)
        column = assemble(name, len(view.manifest), [piece])
        return self._of(replace(view, added={**view.added, name: column}))

    def where(self, condition: str | ArrayLike) -> "Dataset":
        """The samples that meet a condition, or for which an array is True.

        A condition has comparisons, `in`, `and`, `or` and `not`, as in "score > 5 and lang in
        ['en', 'de']". A missing value fails every comparison, and `score is None` finds those.
        `has('txt')` holds for the samples with that member.
        """
        view = self._view
        if isinstance(condition, str):
            return self._of(view.where(condition))
        kind, values, present, _ = per_sample(view, "A condition that is not text", condition)
        if kind != "boolean" and len(view):
            raise ShardpipeError(
                f"where() takes text, or an array of True and False, not one of {kind}s."
            )
        return self._of(view.only(view.by_number(present & (values != 0))))

    def keep(self, keys: Keys, *, missing_ok: bool = False) -> "Dataset":
        """The samples with these keys: a list, or a text file with one to a line.

        Unless `missing_ok`, a list is refused if none of its keys is in the manifest, or if one
        only resembles a key, as a file's name does.
        """
        return self._filter(KeyFilter(read_keys("keys", keys), set(), missing_ok))

    def exclude(self, keys: Keys, *, missing_ok: bool = False) -> "Dataset":
        """The samples without these keys, which are given as for `keep`."""
        return self._filter(KeyFilter(None, read_keys("keys", keys), missing_ok))

    def split(
        self, share: float, seed: int | None = None, *, by: str | None = None
    ) -> "tuple[Dataset, Dataset]":
        """(The rest, about that share). A sample's side depends only on its key and the seed.

        Samples that `pack` found to share an image stay together. Any other image on both sides is
        refused, unless `by` says what goes together: equal values of a column, equal images
        ("image"), or only equal keys ("key"). To split one side again, pass another `seed` than 0.
        """
        if isinstance(share, bool) or not isinstance(share, Real) or not 0 < float(share) < 1:
            raise ShardpipeError(f"share must be between 0 and 1, as 0.01, not {shown(share)}.")
        if not isinstance(by, str | None):
            raise ShardpipeError(f'by is a column\'s name, "image" or "key", not {shown(by)}.')
        seed = None if seed is None else whole_number("seed", seed)
        rest, held = split_view(self._view, float(share), seed, by, self._reader.read)
        return self._of(rest), self._of(held)

    def repeat(self, counts: float | str | ArrayLike) -> "Dataset":
        """Visit each sample so many times in a training epoch: a number, an array or a column.

        Fractions are met over epochs, and 0 leaves a sample out. The counts multiply any that the
        view has. `len`, indexing and validation ignore them.
        """
        return self._of(repeated(self._view, counts))

    def balance(self, name: str) -> "Dataset":
        """Repeats that give each value of a column an equal share of an epoch of `len(self)`."""
        return self._of(balanced(self._view, name))

    def save(self, path: Location) -> Path | str:
        """Write the view as a manifest, with its columns and repeats, and return its path."""
        return save(self._view, path)

    def _of(self, view: View) -> "Dataset":
        other = copy.copy(self)
        other._view = view
        return other

    def _filter(self, key_filter: KeyFilter) -> "Dataset":
        one_of("missing_ok", key_filter.missing_ok, True, False)
        kept, warnings = key_filter.choose(self._reader.key_index())
        for warning in warnings:
            warn(warning)
        return self._of(self._view.only(kept))


ROWS, COLUMNS, CELL = 5, 12, 40  # the most that a notebook's table has, and characters in a cell


def text(view: View) -> str:
    fields, columns = abridge(sorted(view.manifest.fields)), abridge(sorted(view.columns), 20)
    return f"<{_heading(view)}; fields: {fields}; columns: {columns}>"


def html(view: View) -> str:
    samples, names = view.numbers(np.arange(min(ROWS, len(view)))), sorted(view.columns)[:COLUMNS]
    columns = [view.columns[name](samples).array().tolist() for name in names]
    rows = zip(view.manifest.keys(samples), *columns, strict=True)
    lines = [_row("th", ("key", *names)), *(_row("td", row) for row in rows)]
    return f"<p>{escape(text(view)[1:-1])}</p><table>{''.join(lines)}</table>"


def _heading(view: View) -> str:
    manifest = view.manifest
    heading = f"Dataset of {len(view):,}"
    heading += f" of the {len(manifest):,}" * (len(view) < len(manifest))
    heading += f" samples in {printable(str(manifest))}"
    if counts := view.counts:
        visits = tally(view.by_index(counts.group_of), len(counts.rates)) @ counts.rates
        heading += f", with {visits:,.0f} visits an epoch"
    return heading


def _row(tag: str, values: tuple[object, ...]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(_cell(value))}</{tag}>' for value in values)}</tr>"


def _cell(value: object) -> str:
    if value is None or value != value:
        return ""
    return f"{value:.6g}" if isinstance(value, float) else printable(str(value))[:CELL]
