"""Values to a column of a batch: a tensor where they agree, otherwise a list. None is changed."""

from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate, get_worker_info

MIN_SHARED_BYTES = 1 << 20  # of a column. Copying a smaller one costs little.


def as_tensor(array: NDArray[Any]) -> Any:
    """A tensor, unless torch has no type for the array's values."""
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":  # long doubles
        return array
    if array.dtype.char != "Q" and array.dtype.isnative and array.flags.carray:
        return torch.from_numpy(array)
    native = np.dtype(array.dtype.str[1:])  # also for `ulonglong`, which is uint64 by another name
    return torch.from_numpy(np.require(array, native, ["C", "W"]).view(native))


def as_array(value: Any) -> NDArray[Any]:
    """The other way round. Floats that NumPy has no type for, such as bfloat16, become float32."""
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        is_known = value.dtype in (torch.float16, torch.float32, torch.float64)
        value = value if is_known else value.float()
    return np.asarray(value)


def stack(values: list[Any], join: Callable[[list[torch.Tensor]], Any] = torch.stack) -> Any:
    if isinstance(values[0], str | bytes) or any(value is None for value in values):
        return values
    if all(isinstance(value, int | float | np.number | np.bool_) for value in values):
        return _stack_numbers(values)
    # A subclass, such as a masked array, holds more than a tensor could.
    values = [as_tensor(v) if type(v) in (np.ndarray, np.memmap) else v for v in values]
    if all(isinstance(value, torch.Tensor) for value in values) and not first_odd_shape(values):
        alike = in_one_type(values)
        return join(alike) if alike else values
    return values


def stack_rows(rows: list[torch.Tensor]) -> torch.Tensor:
    """`torch.stack`, for a whole column of a batch.

    In a DataLoader's worker, `default_collate` stacks straight into shared memory. That saves the
    copy with which the batch would be sent.
    """
    size = len(rows) * rows[0].numel() * rows[0].element_size()
    if get_worker_info() and size >= MIN_SHARED_BYTES and all(map(_is_plain, rows)):
        with suppress(RuntimeError):  # the rows have gradients, or shared memory is full
            return cast(torch.Tensor, default_collate(rows))
    return torch.stack(rows)


def _is_plain(row: torch.Tensor) -> bool:
    """Whether it has no class, device or order in memory that a stack would have to keep."""
    is_usual = type(row) is torch.Tensor and row.is_cpu and row.layout is torch.strided
    return is_usual and row.is_contiguous()


def first_odd_shape(values: list[Any]) -> int | None:
    """Among nothing but tensors, the first whose shape is not that of the one at 0."""
    if not all(isinstance(value, torch.Tensor) for value in values):
        return None
    return next((i for i, value in enumerate(values) if value.shape != values[0].shape), None)


def _stack_numbers(values: list[Any]) -> Any:
    """NumPy would round a large whole number that stands beside a float."""
    array = np.array(values)
    if array.dtype.hasobject:  # past 64 bits
        return values
    if array.dtype.kind == "f":
        pairs = zip(values, array.tolist(), strict=True)
        if any(isinstance(old, int | np.integer) and int(old) != new for old, new in pairs):
            return values
    return as_tensor(array)


def in_one_type(values: list[torch.Tensor]) -> list[torch.Tensor] | None:
    """The type that torch would pick, or a wider one if that would change a value."""
    dtypes = {value.dtype for value in values}
    if len(dtypes) == 1:
        return values
    choices = [torch.int64, torch.float64, torch.complex128]
    choices = choices[max(2 if d.is_complex else int(d.is_floating_point) for d in dtypes) :]
    with suppress(RuntimeError):  # torch promotes no wide unsigned type
        choices.insert(0, reduce(torch.promote_types, dtypes))
    for dtype in choices:
        if all(_holds(dtype, value) for value in values):
            return [value.to(dtype) for value in values]
    return None


def _holds(dtype: torch.dtype, value: torch.Tensor) -> bool:
    converted = value.to(dtype)
    if value.is_complex():
        return dtype.is_complex
    converted = converted.real if dtype.is_complex else converted
    same = (converted.to(value.dtype) == value) | (converted.isnan() & value.isnan())
    # An unsigned number that overflows into a signed one would come back unharmed.
    return bool((same & ((converted.double() < 0) == (value.double() < 0))).all())
