"""What a function returns for a batch, checked, and made into the members of each row."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from shardpipe.decode.replay import AXES, VISIT
from shardpipe.errors import ShardpipeError, abridge, describe, printable
from shardpipe.fields import GEOMETRY_KEYS, OWN_KEYS
from shardpipe.job import SIZES_COLUMN, VISIT_COLUMN
from shardpipe.manifest.columns import MAX_TEXT_BYTES
from shardpipe.precomputing.share import SourceBatch
from shardpipe.precomputing.task import Computation
from shardpipe.selection.catalog import LATENT_AXES, SIZES
from shardpipe.selection.layout import FIT_RECORD
from shardpipe.writing.values import as_plain_tensor, encode_json, encode_tensor

SUFFIXES = ("safetensors", "json", "bin")  # for tensors and numbers, documents and text, and bytes
SIZE_KEYS = (*GEOMETRY_KEYS, "flipped")

Sizes = dict[str, Any]


class Computed(NamedTuple):
    """One sample's members, or else the cause for which it is left out."""

    number: int
    key: str
    members: dict[str, bytes]  # by extension
    cells: dict[str, Any]  # those of its values that a column can hold
    cause: str | None = None
    keeps_sizes: bool = False  # whether its size keys are those that it has in the source


def serialize_rows(
    work: SourceBatch, seen: Mapping[str, Any], values: Mapping[str, Any]
) -> Iterator[Computed]:
    """Each sample of a batch, from the size keys that the function has `seen`, and its `values`."""
    count = len(work.order)
    seen = {name: _split_rows(name, value, count) for name, value in seen.items()}
    columns = {name: _split_rows(name, value, count) for name, value in values.items()}
    sizes = {name: _to_lists(columns.pop(name)) for name in SIZE_KEYS if name in columns}
    places = {row: place for place, row in reversed(list(enumerate(work.order)))}
    is_replayed = {SIZES_COLUMN, VISIT_COLUMN} & work.rows.columns.keys()
    for row, (number, key) in enumerate(zip(work.numbers.tolist(), work.rows.keys, strict=True)):
        sample = Computed(number, key, {}, {}, work.causes.get(row))
        if not sample.cause:
            place = places[row]
            sample.members.update(work.copies[row] or {})
            own = {name: column[place] for name, column in columns.items()}
            earlier = sample.members.pop(SIZES, None)
            axes = None if earlier and is_replayed else _count_axes(own.values())
            keys, returned = _sizes_at(seen, place), _sizes_at(sizes, place)
            if keys or work.visits[row]:
                keys[VISIT] = work.visits[row]
            try:
                own[SIZES] = _merge_size_keys(earlier, keys, returned, axes)
            except ShardpipeError as error:
                raise ShardpipeError(describe(work.rows.urls[row], key, str(error))) from None
            if earlier and own[SIZES] == json.loads(earlier):
                sample = sample._replace(keeps_sizes=True)
            for name, value in own.items():
                try:
                    _add_value(sample, name, value)
                except (TypeError, ValueError, KeyError, RuntimeError, OverflowError) as error:
                    cause = (
                        f'"{name}" cannot be stored ({error}). A value is a tensor, an array, a '
                        "number, text, bytes, None, or lists and dicts that JSON can hold."
                    )
                    raise ShardpipeError(describe(work.rows.urls[row], key, cause)) from None
        yield sample


def extensions_of(name: str) -> list[str]:
    return [f"{name.lower()}.{suffix}" for suffix in SUFFIXES]


def copy_size_keys(work: SourceBatch) -> dict[str, Any]:
    """The size keys as the function gets them, copied before it can change them."""
    planned = {name: _to_lists(work.collated[name]) for name in SIZE_KEYS if name in work.collated}
    later = work.batch if isinstance(work.batch, Mapping) else {}
    return {name: [column[row] for row in work.order] for name, column in planned.items()} | {
        name: _to_lists(later[name])
        for name in SIZE_KEYS
        if name in later and later[name] is not work.collated.get(name)
    }


def names_of(returned: object) -> list[str]:
    """Those of the values. A size key is none: it takes the place of the batch's own."""
    if not isinstance(returned, Mapping) or not returned:
        raise ShardpipeError(
            'The function must return a dict with a value for each row, as {"latent": latents}, '
            f"not {'an empty one' if isinstance(returned, Mapping) else type(returned)}."
        )
    for name in returned:
        if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII)):
            raise ShardpipeError(
                f"A value's name has 1 to 100 letters, digits, _, . and -, not {name!r:.120}."
            )
    if not (names := sorted(returned.keys() - set(SIZE_KEYS))):
        raise ShardpipeError(
            f"The function returns only {abridge(list(returned))}. A size key replaces the batch's "
            "own, and is no value. Return a value too, or give this one another name."
        )
    return names


def check_names(names: list[str], task: Computation) -> None:
    taken = {*OWN_KEYS, SIZES, FIT_RECORD}
    if task.selection.names:
        taken.add("source")
    for part in task.sources.values():
        taken.update(part.manifest.fields, map(str.lower, part.catalog.values))
        taken.update(map(str.lower, part.view.taken_names))
    ours: dict[str, str] = {}  # the name that each member or column would be of
    for name in names:
        if clash := taken & {name.lower(), *extensions_of(name)}:
            raise ShardpipeError(
                f'The function returns "{name}", and the dataset has "{abridge(sorted(clash))}" '
                "already. Give the value another name."
            )
        for stored in name.lower(), *extensions_of(name):
            if (other := ours.setdefault(stored, name)) != name:
                raise ShardpipeError(
                    f'The function returns "{other}" and "{name}", which would both be stored as '
                    f'"{stored}". Give one of them another name.'
                )


def _sizes_at(columns: Mapping[str, Any], row: int) -> Sizes:
    return {name: column[row] for name, column in columns.items() if column[row] is not None}


def _add_value(sample: Computed, name: str, value: Any) -> None:
    if name == SIZES:  # every sample has it, so none is without a member
        sample.members[SIZES] = encode_json(value, takes_arrays=False)
        return
    tensor, document, raw = extensions_of(name)
    if isinstance(value, bool | int | float | np.ndarray | np.number | np.bool_ | torch.Tensor):
        sample.members[tensor] = encode_tensor(whole := as_plain_tensor(value), name)
        if whole.numel() == 1 and not whole.is_complex():
            sample.cells[name] = whole.item()
    elif value is None:
        sample.cells[name] = None
    elif isinstance(value, bytes | bytearray):
        sample.members[raw] = bytes(value)
    else:
        sample.members[document] = encode_json(value, takes_arrays=False)
        if isinstance(value, str) and len(value.encode(errors="replace")) <= MAX_TEXT_BYTES:
            sample.cells[name] = str(value)


def _split_rows(name: str, value: Any, count: int) -> Any:
    if (rows := _rows(value)) is None or len(rows) != count:
        found = f"{value!r:.60}" if rows is None else f"{len(rows):,} of them"
        raise ShardpipeError(
            printable(
                f'"{name}" needs a value for each of the batch\'s {count:,} rows, fillers too, as '
                f"a tensor, an array or a list. The function returned {found}."
            )
        )
    return rows


def _rows(value: Any) -> Any:
    """Something to take a row of, or None. A tensor leaves its device in one copy."""
    if isinstance(value, torch.Tensor) and value.is_nested:
        return value.unbind()
    if isinstance(value, torch.Tensor):
        return value.detach().cpu() if value.ndim else None
    if isinstance(value, np.ndarray):
        return None if not value.ndim else value.tolist() if value.dtype.kind in "OSUT" else value
    return value if isinstance(value, list | tuple) else None


def _to_lists(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_to_lists, value))
    return value.tolist() if hasattr(value, "tolist") else value


def _count_axes(values: Iterable[Any]) -> int:
    """The most among one row's values. A single number has none, whatever its shape."""
    shapes = (value.shape for value in values if isinstance(value, torch.Tensor | np.ndarray))
    most = max((len(shape) for shape in shapes if set(shape) != {1}), default=0)
    return min(most, LATENT_AXES)


def _merge_size_keys(stored: bytes | None, own: Sizes, returned: Sizes, axes: int | None) -> Sizes:
    """What the member holds: an earlier call's keys or the batch's `own`, and over them `returned`.

    A sample has one set of size keys, though several calls may each have cropped its image.
    Training needs those of the crop that its latent was made from, and a latent is told by its
    axes: it has more than an embedding, which has more than a score.

    `axes` are those of the new values, or None if the batch had its keys from the earlier call.
    """
    earlier = json.loads(stored) if stored else {}
    earlier_axes = earlier.pop(AXES, LATENT_AXES)
    if not earlier:
        return own | returned | {AXES: axes or 0} if own or returned else {}
    if axes is None:
        own = {name: value for name, value in own.items() if name != VISIT}
        return earlier | own | returned | {AXES: earlier_axes}
    if own and axes > earlier_axes:
        return own | returned | {AXES: axes}
    if own and axes == LATENT_AXES:
        _check_same_crop(earlier | returned, own | returned)
    return earlier | returned | {AXES: earlier_axes}


def _check_same_crop(earlier: Sizes, own: Sizes) -> None:
    facts = [(name, earlier.get(name, False), own.get(name, False)) for name in SIZE_KEYS]
    times = [(sizes.get(VISIT) or {}).get("times") for sizes in (earlier, own)]
    if all(times):
        facts.append(("the first and last frame at", times[0], times[1]))
    for name, before, now in facts:
        if before != now:
            raise ShardpipeError(
                f"its stored values were made from a picture with {name} {before}, and the new "
                f"ones from one with {now}. Both have two or more axes, as latents do, and a "
                "sample has one set of size keys. Use the earlier buckets, crop and flip, or "
                "start from the first source, as in Dataset(source).keep(result.keys())."
            )
