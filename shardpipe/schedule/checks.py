"""Warnings about a stream's columns, worked out from the index before the first batch."""

import json
from collections.abc import Iterator, Sequence

import numpy as np

from shardpipe.codecs.table import codec_for, kind_of
from shardpipe.errors import describe, printable
from shardpipe.fields import Choices, Field, Mask
from shardpipe.geometry import same_ratio
from shardpipe.manifest.read import Manifest
from shardpipe.plan.draws import Ints
from shardpipe.plan.population import CHUNK, Population
from shardpipe.schedule.layout import FIT_RECORD, MATCH, paired, stretch_warning
from shardpipe.schedule.selection import Selection

RARE = 0.9  # a picture that fewer samples have than this share of another's


def rare_default(selection: Selection) -> str | None:
    """Says so if the member that picks the bucket, by default, is rarer than another would be."""
    manifest, chosen = selection.manifest, selection.shaped
    if not (chosen and selection.shaped_by_default):
        return None
    codec = codec_for(chosen[0])
    kind = codec.name
    counts = {e: len(field.size) for e, field in manifest.fields.items() if kind_of(e) == kind}
    having = sum(counts[extension] for extension in chosen)
    common = max(counts, key=lambda extension: (counts[extension], "." not in extension))
    if having >= RARE * counts[common]:
        return None
    name = "image" if codec.spatial else common
    complete = (e for e, field in manifest.fields.items() if field.sample is None and e != common)
    fields = {name: common} | {e: e for e in complete if e != FIT_RECORD}
    if codec.spatial and "." not in common:  # another format of the same picture
        fields[name] = ";".join([common, *chosen])
    return printable(
        f"By default the main {kind} is {';'.join(chosen)}, which only {having:,} of "
        f"{len(manifest):,} samples have, while {counts[common]:,} have {common}. To use that, "
        f"pass fields={json.dumps(fields)}"
    )


def unmatched(parts: Sequence[Selection]) -> Iterator[str]:
    """A line for each field that samples may lack, and that all do: most likely, a slip."""
    found = {c.partition(MATCH)[0] for part in parts for c, own in part.members.items() if own}
    return (parts[0].no_sample_has(name) for name in parts[0].fields or () if name not in found)


def stretched(selection: Selection) -> Iterator[str]:
    """A line for each second picture or mask that has another aspect ratio than the main one."""
    manifest, main = selection.manifest, selection.shape_of
    if main is None or not selection.grouping.resizes:
        return
    sides = manifest.shape_sides[:, :2].astype(np.int64)
    for name in paired(selection.fields, selection.members, selection.shaped):
        own, count, first = selection.shapes_of(selection.members[name]), 0, None
        for start in range(0, len(own), CHUNK):
            rows = start + np.flatnonzero(own[start : start + CHUNK] != main[start : start + CHUNK])
            rows = rows[sides[own[rows]].all(axis=1)]  # a sample that lacks it has no shape
            rows = rows[~same_ratio(sides[own[rows]].T, sides[main[rows]].T)]
            count, first = count + len(rows), rows[:1] if first is None and len(rows) else first
        if first is not None:
            row, size = selection.rows(first, [0])[0], sides[own[first[0]]].tolist()
            yield f"{count:,} sample(s) will be stretched. The first is " + describe(
                row.url, row.key, stretch_warning(name, size, row.size, selection.fields)
            )


def uneven_columns(
    parts: Sequence[Selection], population: Population, moves: bool
) -> Iterator[str]:
    """A line for each column that is a tensor in some batches and a list in others.

    `parts` are the selections that make up the population. `moves` says that pictures may go to
    another bucket than their nearest, so that any two may meet.
    """
    fields, moves = parts[0].fields or {}, moves or bool(population.edges)
    masks = {name for name, field in fields.items() if isinstance(field, Mask)}
    plain = {name for name, field in fields.items() if isinstance(field, Field) and field.is_plain}
    names = dict.fromkeys(name for part in parts for name in part.members if MATCH not in name)
    for name in names:
        if name in fields and (fields[name].collation or name not in masks | plain):
            continue
        codecs = {codec_for(e) for part in parts for e in part.members.get(name, ())}
        kinds = {codec.name for codec in codecs}
        if not any(codec.stacks for codec in codecs):
            continue
        fitted = name in masks and population.buckets
        if lacking := sum(_lacking(part, part.members.get(name, ())) for part in parts):
            if lacking == len(population):
                continue
            cause = f"{lacking:,} sample(s) lack it. Name it in fields= to leave those out"
        elif len(kinds) > 1 and name not in masks:
            cause = f"its members are of several kinds ({', '.join(sorted(kinds))}). Name only one"
        elif (
            (all(codec.has_shape and not codec.spatial for codec in codecs) or name in masks)
            and not fitted
            and (shapes := _shapes_that_meet(parts, name, None if moves else population))
        ):
            cause = (
                f"the shapes {shapes[0]} and {shapes[1]} can meet in one batch. Pad it with "
                'Field(collate="pad"). Or, if no picture needs a bucket, group by its shape: '
                f'buckets=Buckets.by("{name}"), with no edges'
            )
        else:
            continue
        yield printable(
            f'"{name}" is a tensor in some batches and a list in others, because {cause}.'
        )


def _lacking(part: Selection, choices: Choices) -> int:
    if any(part.manifest.fields[extension].sample is None for extension in choices):
        return 0
    has = part.has(choices)
    return len(part) - int(np.count_nonzero(has if part.samples is None else has[part.samples]))


def _shapes_that_meet(
    parts: Sequence[Selection], name: str, population: Population | None
) -> tuple[tuple[int, ...], ...]:
    """Two shapes of a column in one bucket of `population`, or anywhere if that is None."""
    numbers: dict[tuple[int, ...], int] = {}  # every manifest numbers its shapes in its own way
    seen, done = np.full(population.bucket_count if population else 1, -1), 0  # [bucket]: a shape
    for part in parts:
        shape_of = part.shapes_of(part.members[name])
        renumbered = _renumbered(part.manifest, numbers)
        for start in range(0, len(shape_of), CHUNK):
            shapes = renumbered[shape_of[start : start + CHUNK]]
            buckets: Ints = np.zeros(len(shapes), np.intp)
            if population:
                buckets = population.nearest[population.shape_of[done : done + len(shapes)]]
            new = seen[buckets] < 0
            seen[buckets[new]] = shapes[new]
            if len(odd := np.flatnonzero(seen[buckets] != shapes)):
                return list(numbers)[shapes[odd[0]]], list(numbers)[seen[buckets[odd[0]]]]
            done += len(shapes)
    return ()


def _renumbered(manifest: Manifest, numbers: dict[tuple[int, ...], int]) -> Ints:
    shapes = (tuple(sides[:rank]) for rank, *sides in manifest.shape_table().tolist())
    return np.array([numbers.setdefault(shape, len(numbers)) for shape in shapes])
