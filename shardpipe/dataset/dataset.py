"""The samples of a manifest, to choose from, weigh and look at."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch.utils.data
from numpy.typing import ArrayLike, NDArray

from shardpipe.dataset import display
from shardpipe.dataset.samples import SampleReader
from shardpipe.errors import ShardpipeError, one_of, warn, whole_number
from shardpipe.manifest.columns import BUILT_IN, Piece, assemble
from shardpipe.manifest.indexing.build import open_source
from shardpipe.manifest.indexing.subset import KeyFilter, Keys, read_keys
from shardpipe.schedule.mix import Mix
from shardpipe.schedule.timeline import Timeline
from shardpipe.storage.access import Remote
from shardpipe.storage.locations.expand import Location, Locations, shown
from shardpipe.views.save import save
from shardpipe.views.split import split_view
from shardpipe.views.view import HasView, View, refuse_pair
from shardpipe.views.weights import balanced, per_sample, repeated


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
        return display.text(self._view)

    def _repr_html_(self) -> str:
        return display.html(self._view)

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
