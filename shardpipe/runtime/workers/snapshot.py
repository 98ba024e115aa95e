"""Tells whether the user's functions do the same in a forked worker as in the trainer.

They do not if they change one of the script's objects, since a worker has only a copy. So a
snapshot lists all that they can reach: their attributes, closures and the globals that they name,
and on from there. It does not look into the globals of installed libraries, or into the memory of
extension types other than those below.

A batch that is found to have changed something is made again in the trainer. So functions that may
write outside their process, to shared memory, a file or a log, never go to a worker at all.
"""

import array
import gc
import io
import itertools
import logging
import mmap
import multiprocessing.queues
import pickle
import random
import site
import socket
import sys
import sysconfig
import threading
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np
import torch

from shardpipe.errors import ShardpipeError

MAX_OBJECTS = 1_000_000  # they are compared after every batch
MAX_SUMMED_BYTES = 1 << 24  # a larger array costs too much to compare

_LIBRARIES = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_ATOMS = frozenset([str, bytes, int, float, bool, complex, type(None)])
_IGNORED = CodeType, FrameType  # they lead everywhere
_OUTPUT_NAMES = {  # in the script's own code
    *("write", "writelines", "writerow", "write_text", "write_bytes", "imwrite", "tofile"),
    *("save", "savez", "savetxt", "save_image", "dump", "logging", "getLogger", "warn"),
}
_UNFORKABLE = (
    io.IOBase,
    logging.Logger,
    mmap.mmap,
    socket.socket,
    threading.Thread,
    multiprocessing.queues.Queue,
    GeneratorType,
)
_PICKLED: tuple[type, ...] = (  # their state is in C, and small
    random.Random,
    np.random.BitGenerator,
    np.random.Generator,
    np.random.RandomState,
    torch.Generator,
    type(iter([])),
    type(iter(range(0))),
)
_OPAQUE = (*_PICKLED, itertools.count, torch.Tensor, np.ndarray, bytearray, array.array)


class Snapshot:
    """The state of all that some functions can reach. A forked child can compare its own with it.

    Raises `ShardpipeError` if they reach something that a forked child cannot use.
    """

    def __init__(self, functions: Iterable[object]) -> None:
        self._holders: list[object] = []  # whose references are compared
        self._variables: list[tuple[Any, str]] = []  # a namespace, and a name in it
        self._opaque: list[object] = []
        self._walk(list(functions))
        self._held = self._references()  # kept, so that no other object gets one's id
        self._state = self._read_state()

    def check(self) -> None:
        """Raise if anything has changed since."""
        if self._read_state() != self._state:
            raise ShardpipeError("A transform changes a variable of your script.")

    def _references(self) -> list[object]:
        variables = [space.get(name) for space, name in self._variables]
        return [*gc.get_referents(*self._holders), *variables]

    def _read_state(self) -> object:
        return list(map(id, self._references())), list(map(_contents, self._opaque))

    def _walk(self, waiting: list[Any]) -> None:
        seen: dict[int, object] = {}
        spaces: list[Any] = []  # of the script's modules and classes
        names: set[str] = set()  # that the script's functions use
        named: set[tuple[int, str]] = set()
        count = 0
        while waiting:
            value = waiting.pop()
            if (count := count + 1) > MAX_OBJECTS:
                raise ShardpipeError("A transform reaches too many objects to watch.")
            if type(value) not in _ATOMS and id(value) not in seen:
                seen[id(value)] = value
                waiting += self._visit(value, spaces, names)
            if not waiting:  # as in `config.calls += 1`, a name may be that of any module's global
                for space, name in itertools.product(spaces, names):
                    if name in space and (id(space), name) not in named:
                        named.add((id(space), name))
                        self._variables.append((space, name))
                        waiting.append(space[name])

    def _visit(self, value: Any, spaces: list[Any], names: set[str]) -> list[Any]:
        """Note an object, and return those that it leads to. None of its own code is run."""
        kind = type(value)
        if issubclass(kind, _IGNORED) or value is sys.stdout or value is sys.stderr:
            return []
        if issubclass(kind, ModuleType):
            spaces += [vars(value)] if _is_script(value) else []
            return []
        if issubclass(kind, type):
            if not _is_script(sys.modules.get(value.__module__)):
                return []
            self._variables += [(vars(value), name) for name in vars(value)]
            return [*vars(value).values(), *value.__bases__]
        if kind is FunctionType:
            found = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
            module = sys.modules.get(value.__globals__.get("__name__", ""))
            if module is None or _is_script(module):
                names.update(own := set(_names_in(value.__code__)))
                if output := own & _OUTPUT_NAMES:
                    raise ShardpipeError(f"A transform calls {min(output)}.")
                self._variables += [(value.__globals__, name) for name in own]
                found += map(value.__globals__.get, own)
            return found
        if what := _describe_unwatchable(value):
            raise ShardpipeError(f"A transform uses {what}.")
        if issubclass(kind, _OPAQUE):
            self._opaque.append(value)
            return []
        with suppress(AttributeError, TypeError):  # Python makes this dict when first asked for it
            object.__getattribute__(value, "__dict__")
        self._holders.append(value)
        return gc.get_referents(value)


def _describe_unwatchable(value: Any) -> str | None:
    """What an object is, if a worker cannot use it, or could change it unseen or for good."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        if not value.is_cpu:
            return f"a tensor on {value.device}"
        return "a tensor in shared memory" if value.is_shared() else None
    if issubclass(kind, np.ndarray) and value.flags.writeable:
        if issubclass(kind, np.memmap) or isinstance(value.base, mmap.mmap | memoryview):
            return "an array in memory that may be shared"
        return "a large array that is not read-only" if value.nbytes > MAX_SUMMED_BYTES else None
    if issubclass(kind, _UNFORKABLE) or kind.__module__ == "sqlite3":
        return f"a {kind.__name__}"
    return None


def _is_script(module: ModuleType | None) -> bool:
    """Whether it is the user's own, and not an installed library's."""
    space = vars(module) if module else {}
    name, file = space.get("__name__", ""), space.get("__file__")
    is_ours = name.partition(".")[0] == "shardpipe"
    return name == "__main__" or bool(file and not is_ours and not file.startswith(_LIBRARIES))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _contents(value: Any) -> object:
    """Something that changes whenever one of `_OPAQUE` does."""
    if isinstance(value, itertools.count):
        return repr(value)
    if isinstance(value, torch.Generator):
        return _contents(value.get_state().numpy())
    if isinstance(value, _PICKLED):
        with suppress(NotImplementedError):  # `random.SystemRandom` has no state
            return pickle.dumps(value)
        return None
    if isinstance(value, torch.Tensor):
        version = None if value.is_inference() else value._version
        with suppress(RuntimeError, TypeError):  # NumPy lacks its type
            return version, _contents(value.detach().numpy())
        return version
    values = np.asarray(value)
    return zlib.crc32(values.tobytes()) if values.nbytes <= MAX_SUMMED_BYTES else None
