"""The result's manifest: the source's index, with the stored members joined to it.

It is made from the sources' manifests and the parts' records, so no shard is read.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from shardpipe.arrays import Ints
from shardpipe.errors import ShardpipeError
from shardpipe.manifest.columns import (
    Column,
    Piece,
    UnstorableValue,
    assemble,
    cells_of,
    narrow_floats,
)
from shardpipe.manifest.fingerprints import digest_of, may_be_same, own_extensions
from shardpipe.manifest.format import PRECOMPUTED, Extras
from shardpipe.manifest.held import Held
from shardpipe.manifest.location import relative
from shardpipe.manifest.read import HELD_FIELD_ARRAYS
from shardpipe.manifest.view import View
from shardpipe.manifest.windows.stored import FILE, gather_windows
from shardpipe.manifest.write import (
    ManifestWriter,
    ShapeTable,
    bytes_in_tar,
    choose_block,
    local_or_uploaded,
)
from shardpipe.precomputing.parts import MEMBER_FACTS, Part, Parts
from shardpipe.precomputing.task import Computation
from shardpipe.precomputing.values import extensions_of
from shardpipe.selection.catalog import SIZES, catalog_of, has_latent_axes
from shardpipe.writing.output import OutputFolder

_MEMBER_ARRAYS = ("shard", *MEMBER_FACTS)
_MAX_NAMED = 100_000  # samples that are left out; any others are only counted


def write_result(task: Computation, parts: Parts, output: OutputFolder) -> None:
    with local_or_uploaded(output.path, output.origin) as path:
        _Result(task, parts, output).write(path)


class _Source:
    """The samples of one source that have values, and where they go in the result."""

    def __init__(self, name: str, view: View, first_sample: int, first_shard: int) -> None:
        self.name, self.view, self.manifest = name, view, view.manifest
        self.numbers = view.numbers(np.arange(len(view)))  # in its own manifest
        self.span, self.first_shard = slice(first_sample, first_sample + len(view)), first_shard


class _Result:
    """Its samples are in the task's order. Its shards are the sources', then the parts'."""

    def __init__(self, task: Computation, parts: Parts, output: OutputFolder) -> None:
        self._task, self._names, self._output = task, parts.names, output
        self._attempt, has_values = parts.attempt, parts.has_values()
        self._left_out = {n: c for n, c in sorted(parts.left_out().items()) if not has_values[n]}
        if not has_values.any():
            raise ShardpipeError(
                f"All {len(task.ids):,} samples failed, or were refused by a transform. The "
                f"first: {next(iter(self._left_out.values()))}."
            )
        self._ids, self._count = task.ids[has_values], int(has_values.sum())

        free = np.where(has_values, has_values.cumsum() - 1, -1)
        self._parts: list[tuple[Part, Ints]] = []  # with the place of each sample, or -1
        for part in parts.stored:
            places = np.where(part.numbers >= 0, free[part.numbers], -1)
            free[part.numbers[places >= 0]] = -1  # in case another part has it too
            if places.max() >= 0:
                self._parts.append((part, places))

        self._sources: list[_Source] = []
        samples = self._source_shards = 0
        ends = np.cumsum(list(map(len, task.sources.values())))[:-1]
        for (name, own), kept in zip(task.sources.items(), np.split(has_values, ends), strict=True):
            if kept.any():
                view = own.view.only(own.view.by_number(kept))
                self._sources.append(_Source(name, view, samples, self._source_shards))
                samples += len(view)
                self._source_shards += len(view.manifest.shards)
        self._shapes = ShapeTable()
        self._stored_bytes = 0

    def write(self, path: Path) -> None:
        facts = json.dumps([self._task.settings, self._names], sort_keys=True).encode()
        dataset = hashlib.sha256(facts + self._ids.astype("<u8").tobytes()).hexdigest()[:32]
        splits = dict.fromkeys(own for source in self._sources for own in source.view.splits)
        filtered_by = {name for source in self._sources for name in source.view.filtered_by}
        with ManifestWriter(path, self._count) as writer:
            extensions = self._write_fields(writer)
            writer.store_keys(self._key_chunks, order=("text", "end"))
            writer.store_shapes(self._shapes.array())
            kept = (own.manifest.stretches_of(own.view.all_flags()) for own in self._sources)
            writer.store_stretches(chain.from_iterable(kept))
            entries = {
                **writer.store_extras(extras := self._extras()),
                PRECOMPUTED: {
                    "values": self._values(extensions),
                    "own": sorted({e for s in self._sources for e in own_extensions(s.manifest)}),
                    "source_shards": self._source_shards,
                    "aligned": self._aligned(),
                    "job": self._task.digest(self._output),
                    "function": self._task.function._asdict(),
                    "attempt": self._attempt,
                },
                "roles": self._roles(),
                **({"splits": list(splits)} if splits else {}),
                **({"filtered_by": sorted(filtered_by)} if filtered_by else {}),
                "excluded": max(0, len(self._left_out) - _MAX_NAMED),
                "ignored": {},
                "left_out": list(self._describe_left_out()),
                "shards": list(self._shards()),
            }
            writer.finish(dataset, 1 if extras.windows else self._block(), entries)

    def _block(self) -> int:
        """With no tar of its own, it is the sources' that training reads."""
        if self._stored_bytes:
            return choose_block(self._count, self._stored_bytes)
        return min(choose_block(self._count, 1), *(own.manifest.block for own in self._sources))

    def _values(self, fields: set[str]) -> dict[str, list[str]]:
        """A source that was itself precomputed keeps its values."""
        names = {name for source in self._sources for name in catalog_of(source.manifest).values}
        names.update(self._names)
        return {name: [e for e in extensions_of(name) if e in fields] for name in sorted(names)}

    def _aligned(self) -> list[str]:
        """The values whose image must be cropped as it was, if a stream reads both."""
        names = {name for source in self._sources for name in catalog_of(source.manifest).latents()}
        for part, _ in self._parts if self._task.reads_image else ():
            is_latent = np.array(list(map(has_latent_axes, part.shapes)))
            for name in self._names:
                rows = part.members.get(extensions_of(name)[0])
                if rows is not None and is_latent[rows[:, 4]].any():
                    names.add(name)
        return sorted(names)

    def _roles(self) -> dict[str, Any]:
        roles: dict[str, Any] = {}
        for source in self._sources:
            for extension, role in source.manifest.roles.items():
                if roles.setdefault(extension, role) != role:
                    raise ShardpipeError(
                        f'The sources of the Mix have other kinds of member under "{extension}". '
                        "Give each source an output of its own, and mix the results."
                    )
        return roles

    def _describe_left_out(self) -> Iterator[dict[str, Any]]:
        selection = self._task.selection
        for number, cause in islice(self._left_out.items(), _MAX_NAMED):
            (owner,), within = selection.owners(np.array([number]))
            manifest, view = selection.parts[owner].manifest, selection.parts[owner].view
            shard = manifest.shards[manifest.shard_numbers(sample := view.numbers(within))[0]]
            url = relative(shard.url, self._output.manifest)
            yield {"shard": url, "key": manifest.keys(sample)[0], "cause": cause}

    def _shards(self) -> Iterator[dict[str, Any]]:
        for source in self._sources:
            entries = source.manifest.whole_head(self._output.manifest)["shards"]
            for entry, count in zip(entries, source.view.shard_samples().tolist(), strict=True):
                yield entry | {"samples": count}
        for part, _ in self._parts:
            if part.tar:
                yield {"url": part.tar, "samples": 0, "bytes": part.size, "joined": True}

    def _write_fields(self, writer: ManifestWriter) -> set[str]:
        """Returns the extensions that some sample has."""
        extensions = {e for source in self._sources for e in source.manifest.fields}
        extensions.update(e for part, _ in self._parts for e in part.members)
        own_shards = np.concatenate(
            [s.first_shard + s.manifest.shard_numbers(s.numbers) for s in self._sources]
        )
        for extension in sorted(extensions):
            members, pieces = self._members(extension)
            if not len(having := np.flatnonzero(members[0] >= 0)):
                extensions.remove(extension)
                continue
            arrays = dict(zip(_MEMBER_ARRAYS, members[:, having], strict=True), sample=having)
            pieces = [
                (at[own], held.take(own))
                for at, held in pieces
                if (own := members[1, at] == 0).any()
            ]
            is_joined = bool(pieces or (arrays["shard"] != own_shards[having]).any())
            if pieces and not arrays["offset"].any():
                arrays = {name: arrays[name] for name in HELD_FIELD_ARRAYS}
            largest = {name: int(values.max()) for name, values in arrays.items()}
            writer.reserve_field(extension, len(having), largest, is_joined)
            for name, values in arrays.items():
                writer.append(("fields", extension, name), values)
            if pieces:
                writer.store_held(extension, Held.gather(self._count, pieces).take(having))
        return extensions

    def _key_chunks(self) -> Iterator[tuple[Ints, Ints]]:
        for source in self._sources:
            yield from source.manifest.key_chunks(source.view.all_flags())

    def _members(self, extension: str) -> tuple[Ints, list[tuple[Ints, Held]]]:
        """[_MEMBER_ARRAYS, sample], with -1 where a sample has none, and those that are held."""
        held: list[tuple[Ints, Held]] = []
        members = np.full((len(_MEMBER_ARRAYS), self._count), -1)
        for source in self._sources:
            if field := source.manifest.fields.get(extension):
                rows = field.rows(source.numbers)
                has, rows = np.flatnonzero(rows >= 0), rows[rows >= 0]
                shards = source.manifest.shard_numbers(source.numbers[has])
                shards = shards if field.shard is None else field.shard[rows].astype(np.int64)
                shapes = np.zeros_like(rows)
                if field.shape is not None:
                    used, shapes = np.unique(field.shape[rows], return_inverse=True)
                    shapes = self._shapes.number(map(source.manifest.shape, used))[shapes]
                found = field.offset[rows], field.size[rows], field.crc[rows], shapes
                digests = digest_of(field, rows).astype(np.int64)
                members[:, source.span.start + has] = source.first_shard + shards, *found, digests
                if field.held:
                    held.append((source.span.start + has, field.held.take(rows)))

        is_copy = extension != SIZES and all(extension not in extensions_of(n) for n in self._names)
        shard = self._source_shards - 1
        for part, places in self._parts:
            shard += bool(part.tar)
            if (stored := part.members.get(extension)) is None:
                continue
            stored = stored[is_used := places[stored[:, 0]] >= 0]
            if extension in part.held:
                held.append((places[stored[:, 0]], part.held[extension].take(is_used)))
            if is_copy:  # the source may have had new captions joined to it since
                now = members[:, places[stored[:, 0]]]
                is_same = (now[2:4] == stored[:, 2:4].T).all(axis=0)
                stored = stored[is_same & may_be_same(now[5], stored[:, 5])]
            sample, offset, size, crc, shape, digest = stored.T
            shape = self._shapes.number(part.shapes)[shape]
            if is_copy:  # so that the sample has the digest that it has in the source
                digest = members[5, places[sample]]
            facts = np.full_like(sample, shard), offset, size, crc, shape, digest
            members[:, places[sample]] = facts
            self._stored_bytes += bytes_in_tar(size[offset > 0])
        return members, held

    def _extras(self) -> Extras:
        pieces: dict[str, list[Piece]] = {}
        has_windows = any(source.manifest.extras.windows for source in self._sources)
        for source in self._sources:
            view = source.view
            names = {name: name for name in (*view.manifest.extras.columns, *view.added)}
            if has_windows and not view.manifest.extras.windows:  # as windows name them
                names |= {
                    name: f"{FILE}_{name}" for name in (FILE, "start", "end") if name in names
                }
                names |= {name: name for name in ("seconds", "frames") if name in view.columns}
            for name, stored in names.items():
                piece = Piece(source.span, view.cells(name), view.name_at)
                pieces.setdefault(stored, []).append(piece)
        if "" not in self._task.sources:
            pieces["source"] = list(map(_name_piece, self._sources))
        columns: dict[str, Column] = {}
        for name, own in pieces.items():
            with suppress(UnstorableValue):  # the sources of a Mix have other types under one name
                columns[name] = assemble(name, self._count, own)
        for name in self._names:
            if all(name in part.columns for part, _ in self._parts):
                with suppress(UnstorableValue):  # text in some parts, and numbers in others
                    own = [_value_piece(name, *pair) for pair in self._parts]
                    columns[name] = narrow_floats(assemble(name, self._count, own))
        source = self._sources[0]
        counts = None if source.name else source.view.counts
        counts = counts and counts._replace(group_of=counts.group_of[source.numbers])
        windows = gather_windows([(s.manifest.extras.windows, s.numbers) for s in self._sources])
        return Extras(columns, counts, windows=windows)


def _name_piece(source: _Source) -> Piece:
    cells, count = cells_of("source", [source.name], str), len(source.view)
    cells = cells._replace(values=cells.values.repeat(count), present=cells.present.repeat(count))
    return Piece(source.span, cells, source.view.name_at)


def _value_piece(name: str, part: Part, places: Ints) -> Piece:
    cells, used = part.columns[name], places >= 0
    cells = cells._replace(values=cells.values[used], present=cells.present[used])
    return Piece(places[used], cells, lambda _: part.tar or "a record")
