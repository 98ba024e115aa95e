"""`repeat` and `balance`, as the visits that each sample is to have in an epoch."""

from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import Ints, tally
from shardpipe.errors import ShardpipeError, printable
from shardpipe.manifest.columns import Cells, as_array, cells_of_array
from shardpipe.manifest.format import Counts
from shardpipe.manifest.view import View
from shardpipe.plan.sequence import MAX_EPOCH_SIZE
from shardpipe.storage.address import safe_repr

_UNIT = 16 * 9 * 125 * 7 * 11 * 13  # so that three decimals and all simple fractions are exact


def repeat_view(view: View, counts: object) -> View:
    """`counts` multiply those that the view has."""
    factor_of: Ints
    if isinstance(counts, Real) and not isinstance(counts, bool):
        factors, factor_of = np.array([float(counts)]), np.zeros(len(view), np.uint8)
    else:
        name = counts if isinstance(counts, str) else "counts"
        cells = (
            view.cells(name) if isinstance(counts, str) else check_per_sample(view, name, counts)
        )
        if cells.kind == "text":
            raise ShardpipeError(
                f"repeat() takes numbers, and {safe_repr(counts)} is text. For equal shares, use "
                "balance(). Otherwise, make an array with a count for each sample."
            )
        factors, factor_of = _unique_with_inverse(view.refuse_gaps(name, cells).values)
    if len(wrong := np.flatnonzero(~(np.isfinite(factors) & (factors >= 0)))):
        first = int((factor_of == wrong[0]).argmax()) if len(factors) > 1 else None
        whose = "" if first is None else f", as {view.name_at(first)} has"
        raise ShardpipeError(f"A count is a number of 0 or more, not {factors[wrong[0]]}{whose}.")
    group_of, factor_numbers, rates = _cross_with_counts(view, factor_of, len(factors))
    unit = view.counts.unit if view.counts else _UNIT
    return _with_counts(view, Counts(group_of, rates * factors[factor_numbers], unit))


def balance_view(view: View, name: object) -> View:
    """Repeats that the view has already still weigh the samples of one value against each other."""
    values, value_of = _unique_with_inverse(view.filled_cells(name).values)
    group_of, value_numbers, rates = _cross_with_counts(view, value_of, len(values))
    totals = np.bincount(value_numbers, rates * tally(group_of, len(rates)), len(values))
    if not (classes := int(np.count_nonzero(totals))):
        return view
    rates = rates * len(view) / (classes * np.where(totals, totals, 1)[value_numbers])
    return _with_counts(view, Counts(group_of, rates, classes * max(1, _UNIT // classes)))


def check_per_sample(view: View, name: str, values: Any) -> Cells:
    """Check an argument that has one value for each sample."""
    array = as_array(values)
    if array.shape != (len(view),):
        found = f"the shape {array.shape}" if array.ndim else safe_repr(values)
        raise ShardpipeError(
            printable(f"{name} needs one value for each of the {len(view):,} samples, not {found}.")
        )
    return cells_of_array(name, array, view.name_at)


def _unique_with_inverse(values: NDArray[Any]) -> tuple[NDArray[Any], Ints]:
    """`np.unique` with its inverse, but with no sort for the usual small whole numbers."""
    if values.dtype.kind == "u" and (length := int(values.max(initial=0)) + 1) <= 1 << 24:
        occurs = tally(values, length) > 0
        numbers = (occurs.cumsum() - occurs).astype(np.min_scalar_type(length))
        return np.flatnonzero(occurs), numbers[values]
    distinct, numbers = np.unique(values, return_inverse=True)
    return distinct, numbers.astype(np.min_scalar_type(len(distinct)))


def _cross_with_counts(
    view: View, value_of: Ints, values: int
) -> tuple[Ints, Ints, NDArray[np.float64]]:
    """Groups of one value and one count so far: each sample's group, and those two of each."""
    if not (counts := view.counts):
        return value_of, np.arange(values), np.ones(values)
    earlier = view.by_index(counts.group_of).astype(np.uint64)
    pairs, group_of = _unique_with_inverse(earlier * np.uint64(values) + value_of)
    groups, value_numbers = np.divmod(pairs.astype(np.int64), max(1, values))
    return group_of, value_numbers, counts.rates[groups]


def _with_counts(view: View, counts: Counts) -> View:
    visits = float(tally(counts.group_of, len(counts.rates)) @ counts.rates)
    if visits > MAX_EPOCH_SIZE:
        raise ShardpipeError(
            f"An epoch has at most {MAX_EPOCH_SIZE:,} visits, and these counts come to "
            f"{visits:,.0f}. A long run needs no long epoch: the stream goes on to the next."
        )
    return replace(view, own_counts=counts._replace(group_of=view.by_number(counts.group_of)))
