"""A pickle whose tensors lie outside it, so that views of one storage are sent once."""

import io
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from shardpipe.runtime.maker import Bytes

SLACK_BYTES = 1 << 12  # between views, always worth sending to keep them together


class _TensorSpan(NamedTuple):
    """A tensor, and the bytes that it spans."""

    start: int  # bytes into its storage
    stop: int
    number: int
    tensor: torch.Tensor


def dumps(
    value: object,
    in_band: Callable[[pickle.PickleBuffer], bool],
    is_shared: Callable[[Bytes], bool],
) -> list[bytes]:
    """A pickle in parts. `is_shared` says whether memory can be sent with no copy."""
    body = _PickleChunks()
    pickler = _Pickler(body)
    pickler.dump(value)
    blocks = [_block(views) for views in _groups(pickler.tensors, is_shared)]
    table = pickle.dumps((blocks, pickler.buffers), protocol=5, buffer_callback=in_band)
    return [table, *body]


def loads(data: bytes | Bytes, buffers: Sequence[Bytes]) -> Any:
    file = io.BufferedReader(_Memory(data))
    blocks, others = pickle.load(file, buffers=buffers)
    tensors = {}
    for block, layouts in blocks:
        storage = torch.from_numpy(np.frombuffer(block, np.uint8)).untyped_storage()
        for number, dtype, *layout in layouts:
            tensors[number] = torch.empty(0, dtype=dtype, device="cpu").set_(storage, *layout)
    return _Unpickler(file, tensors, others).load()


class _PickleChunks(list[bytes]):
    """A file for a pickler, which hands over each large `bytes` as it is, with no copy."""

    write = list.append


class _Memory(io.RawIOBase):
    """A file for an unpickler. `io.BytesIO` would begin with a copy."""

    def __init__(self, data: bytes | Bytes) -> None:
        self._rest = memoryview(data)  # type: ignore[arg-type]

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        part, self._rest = self._rest[: len(buffer)], self._rest[len(buffer) :]
        buffer[: len(part)] = part
        return len(part)


class _Pickler(pickle.Pickler):
    """A pickler that omits tensors and buffers. `persistent_id` costs a call for each string."""

    def __init__(self, file: _PickleChunks) -> None:
        self.tensors: list[torch.Tensor] = []
        self.buffers: list[pickle.PickleBuffer] = []
        super().__init__(file, protocol=5, buffer_callback=self.buffers.append)

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, torch.Tensor) or not _is_plain(value):
            return NotImplemented
        if type(value) is not torch.Tensor or value.requires_grad or vars(value):
            bare = torch.Tensor.as_subclass(value, torch.Tensor).detach()
            return _restore_subclass, (bare, type(value), value.requires_grad, vars(value))
        if not value.numel():
            return _empty, (tuple(value.shape), value.dtype)
        self.tensors.append(value)
        return _tensor, (len(self.tensors) - 1,)


class _Unpickler(pickle.Unpickler):
    """An unpickler that puts the tensors back."""

    def __init__(self, file: Any, tensors: dict[int, torch.Tensor], buffers: Any) -> None:
        super().__init__(file, buffers=buffers)
        self._tensors = tensors

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._tensors.__getitem__ if found is _tensor else found


def _tensor(number: int) -> torch.Tensor:
    """The name under which a pickle asks `_Unpickler` for a tensor."""
    raise pickle.UnpicklingError(f"Tensor {number} lies outside this pickle.")


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def _restore_subclass(
    bare: torch.Tensor, kind: type, grad: bool, state: dict[str, Any]
) -> torch.Tensor:
    tensor: torch.Tensor = bare.as_subclass(kind)
    vars(tensor).update(state)
    return tensor.requires_grad_(grad)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its class, attributes, bytes and strides say all that there is to say of it."""
    hooks = "__reduce_ex__", "__getstate__", "__setstate__", "__slots__", "__torch_dispatch__"
    if any(getattr(type(tensor), h, None) is not getattr(torch.Tensor, h, None) for h in hooks):
        return False
    special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return tensor.is_cpu and tensor.layout == torch.strided and not special


def _groups(
    tensors: list[torch.Tensor], is_shared: Callable[[Bytes], bool]
) -> Iterator[list[_TensorSpan]]:
    """Views that travel together. They part only where most of what they span is of no use."""
    by_storage = defaultdict(list)
    for number, tensor in enumerate(tensors):
        storage = tensor.untyped_storage()
        by_storage[storage.data_ptr(), storage.nbytes()].append(_view(number, tensor))
    for views in by_storage.values():
        if _is_dense(views) or is_shared(_bytes(views[0].tensor)):
            yield views
            continue
        for run in _overlapping_runs(views):
            if _is_dense(run):
                yield run
            else:  # such as one column of a large table
                yield from ([_view(view.number, view.tensor.clone())] for view in run)


def _view(number: int, tensor: torch.Tensor) -> _TensorSpan:
    first, size = int(tensor.storage_offset()), tensor.element_size()
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return _TensorSpan(first * size, (first + reach + 1) * size, number, tensor)


def _is_dense(views: list[_TensorSpan]) -> bool:
    span = max(view.stop for view in views) - min(view.start for view in views)
    used = sum(min(view.tensor.nbytes, view.stop - view.start) for view in views)
    return span <= 2 * used + SLACK_BYTES


def _overlapping_runs(views: list[_TensorSpan]) -> list[list[_TensorSpan]]:
    runs: list[list[_TensorSpan]] = []
    stop = 0
    for view in sorted(views):
        if view.start >= stop:
            runs.append([])
        runs[-1].append(view)
        stop = max(stop, view.stop)
    return runs


def _block(views: list[_TensorSpan]) -> tuple[pickle.PickleBuffer, list[tuple[Any, ...]]]:
    """The bytes that the views span, and where each lies in them."""
    start, stop = min(view.start for view in views), max(view.stop for view in views)
    start -= start % max(view.tensor.element_size() for view in views)
    layouts = [
        (number, t.dtype, (at - start) // t.element_size(), tuple(t.shape), t.stride())
        for at, _, number, t in views
    ]
    return pickle.PickleBuffer(_bytes(views[0].tensor)[start:stop].data), layouts


def _bytes(tensor: torch.Tensor) -> Bytes:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage()).numpy()
