"""Warnings about a stream's columns, worked out from the index before the first batch."""

import json
from collections.abc import Iterator, Sequence

import numpy as np

from shardpipe.codecs.table import codec_for, kind_of
from shardpipe.errors import printable
from shardpipe.manifest.read import Manifest
from shardpipe.plan.draws import Ints
from shardpipe.plan.population import CHUNK, Population
from shardpipe.schedule.fields import FIT_RECORD, Choices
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


def uneven_columns(
    parts: Sequence[Selection], population: Population, masks: frozenset[str], moves: bool
) -> Iterator[str]:
    """A line for each column that is a tensor in some batches and a list in others.

    `parts` are the selections that make up the population. `moves` says that pictures may go to
    another bucket than their nearest, so that any two may meet.
    """
    for name in dict.fromkeys(name for part in parts for name in part.members):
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
                f"the shapes {shapes[0]} and {shapes[1]} can meet in one batch. Group by it, as "
                'the first of fields= with buckets="stored", or pad it in a transform'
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
