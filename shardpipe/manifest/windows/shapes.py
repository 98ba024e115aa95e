"""The shapes of windows: those of the clips that would be left if the files were really cut.

So buckets, limits and reports treat a window as they treat any clip.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from shardpipe.arrays import Ints, Runs, chunks_of, lazy_array
from shardpipe.codecs.table import has_pixels
from shardpipe.codecs.video.timing import are_clips, clip_columns, shorten
from shardpipe.manifest.columns import Where
from shardpipe.manifest.keys import hash_mix
from shardpipe.manifest.read import FieldTable, Manifest
from shardpipe.manifest.windows.cuts import Cuts, ListedCuts, TimedCuts
from shardpipe.manifest.windows.stored import CutShapes, WindowList

CUT_SIDES = 5  # of such a shape
_MOST_PAIRS = 1 << 26  # of a kind of clip and a number of frames, that are numbered with no sort
_STRIDE = 1 << 13  # windows at a time, since their counts take a dozen temporaries of floats


def cut_shapes(files: Manifest, cuts: Cuts) -> CutShapes:
    sides = files.shape_sides
    by_field, added, is_clip = {}, [np.zeros((0, sides.shape[1]), np.uint32)], are_clips(sides)
    for extension, field in files.fields.items():
        has_clips = has_pixels(extension) and field.shape is not None and is_clip[field.shape].any()
        if has_clips and isinstance(cuts, TimedCuts):
            first = len(sides) + sum(map(len, added))
            by_field[extension], own = _cut_field(files, field, cuts, first)
            added.append(np.pad(own, [(0, 0), (0, sides.shape[1] - CUT_SIDES)]).astype(np.uint32))
    return CutShapes(by_field, np.concatenate(added))


def with_findings(files: Manifest, listed: WindowList) -> WindowList:
    """With its bad windows and its shapes, so that no start of a run has to work them out."""
    if not ListedCuts.can_cut(files):
        return listed
    cuts = ListedCuts(files, listed)
    return replace(listed, bad=cuts.find_bad(), shapes=cut_shapes(files, cuts))


def _cut_field(
    files: Manifest, field: FieldTable, cuts: TimedCuts, first: int
) -> tuple[Ints, Ints]:
    """The number of each window's shape, and the new shapes, which are numbered from `first`."""
    assert field.shape is not None
    shape_of = np.zeros(len(files), field.shape.dtype)
    shape_of[slice(None) if field.sample is None else field.sample] = field.shape
    sides = files.shape_sides
    is_clip, lengths = are_clips(sides), clip_columns(sides)
    # Clips of one size and rate are of one kind. Any other shape is a kind of its own.
    hashes = np.where(is_clip, lengths["fps"], -1 - np.arange(len(sides))).view(np.uint64)
    hashes = hash_mix(hash_mix(hashes, sides[:, 0]), sides[:, 1])
    used = np.flatnonzero(np.bincount(shape_of, minlength=len(sides)))
    kind_of = np.zeros(len(sides), np.int64)
    _, examples, kind_of[used] = np.unique(hashes[used], return_index=True, return_inverse=True)

    frames = np.where(is_clip, lengths["frames"], np.nan)[shape_of]
    count = partial(cuts.count_frames, frames, lengths["seconds"][shape_of])
    counts = np.empty(len(cuts.runs), np.min_scalar_type(int(np.nanmax(frames))))
    for some in chunks_of(len(counts), _STRIDE):
        counts[some] = count(some)
    kinds, pair_counts, pair_of = _number_pairs(cuts.runs, kind_of[shape_of], counts)

    numbers = used[examples[kinds]]  # what is no clip keeps its shape
    is_cut = is_clip[numbers]
    added = _make_storable(shorten(sides[numbers[is_cut]], pair_counts[is_cut]))
    numbers[is_cut] = first + np.arange(len(added))
    numbers = numbers.astype(np.min_scalar_type(first + len(added)))
    return lazy_array(len(counts), lambda some: numbers.take(pair_of(some)))[:], added


def _number_pairs(
    runs: Runs, kind_of: Ints, counts: Ints
) -> tuple[Ints, Ints, Callable[[Where], Ints]]:
    """The distinct pairs of a file's kind and a window's count, and which some windows have."""
    width, chunks = int(counts.max()) + 1, list(chunks_of(len(counts)))
    firsts = kind_of * width

    def encode(some: Where) -> Ints:
        return np.asarray(runs.spread(firsts, some) + counts[some])

    if (most := int(firsts.max()) + width) > _MOST_PAIRS:
        codes = np.unique(np.concatenate([np.unique(encode(some)) for some in chunks]))
        return codes // width, codes % width, lambda some: codes.searchsorted(encode(some))
    occurs = np.zeros(most, np.bool_)
    for some in chunks:
        occurs[encode(some)] = True
    codes, places = np.flatnonzero(occurs), occurs.cumsum(dtype=np.int32) - 1
    return codes // width, codes % width, lambda some: places.take(encode(some))


def _make_storable(sides: Ints) -> Ints:
    """With each length in its lowest terms or, past 32 bits, rounded to those."""
    length = sides[:, 3:] // np.gcd(sides[:, 3], sides[:, 4])[:, None]
    excess = (np.frexp(length.max(axis=1, initial=0))[1] - 32).clip(0)
    return np.hstack([sides[:, :3], length >> excess[:, None]])
