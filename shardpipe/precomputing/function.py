"""Tells the function that made some values from another, in any process and on any Python.

Its own code must not change. What it reaches (variables, helpers, weights, the stream's transforms)
may differ for harmless reasons, so there a difference only makes `run` try it on a stored batch.
So does anything that it reaches and that cannot be described, such as a config object.
"""

import dis
import hashlib
import inspect
import re
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import partial
from itertools import pairwise
from numbers import Number
from pathlib import PurePath
from tokenize import TokenError
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

MAX_DEPTH = 8  # of helpers and attributes that are followed
MAX_ITEMS = 256  # that are looked at, of a container or a tensor

_PLACEMENT = re.compile("rank|world_size|device|gpu", re.IGNORECASE)  # names that differ by rank
_DEVICE = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")
_ADDS_TO = {"append", "extend", "add"}  # methods that write to a log
_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


class Identity(NamedTuple):
    """A function, as a record has it. All but the first two are digests."""

    name: str
    python: str
    bytecode: str
    source: str  # empty if there is no file to read it from
    inputs: str

    def has_other_code(self, other: "Identity") -> bool:
        return self.python == other.python and self.bytecode != other.bytecode

    def is_surely(self, other: "Identity", has_version: bool) -> bool:
        """A `version` is taken at its word for all but the code."""
        if self.python == other.python:
            same_code = self.bytecode == other.bytecode
        else:
            same_code = self.source == other.source != ""
        return same_code and (has_version or self.inputs == other.inputs)


def identify(function: Callable[..., Any], transforms: Iterable[object]) -> Identity:
    core = _unwrap(function)
    code = getattr(core, "__code__", None)
    name = getattr(core, "__qualname__", type(core).__qualname__)
    return Identity(
        name,
        sys.version.split()[0],
        _digest(_bytecode(code) if code else name),
        _digest(text) if (text := _source(code) if code else name) else "",
        _digest(_ReachedValues(function, transforms).facts),
    )


def has_hidden_inputs(function: Callable[..., Any], transforms: Iterable[object]) -> bool:
    """Whether it reaches something that could change and leave its `Identity` as it is."""
    inputs = _ReachedValues(function, transforms)
    return bool(inputs.hidden - inputs.logs)


class _ReachedValues:
    """Describes what a function reaches.

    Attributes:
        facts: The description.
        hidden: The names of what it leaves out, wholly or in part, such as all lists and sets.
        logs: The names that the code adds to, which are taken not to shape its values.
    """

    def __init__(self, function: Callable[..., Any], transforms: Iterable[object]) -> None:
        self._own_code = code = getattr(_unwrap(function), "__code__", None)
        self._seen: dict[int, object] = {}  # it holds each, so that no id comes twice
        self.hidden: set[str] = set()
        self.logs: set[str] = set()
        names = _names_in(code) if code else set()
        self.facts = list(self._describe("", (function, *transforms), names, 0))

    def _describe(self, name: str, value: Any, names: set[str], depth: int) -> Iterator[object]:
        """`names` are those that the code so far uses. Only such attributes are followed."""
        if isinstance(value, Number | str | bytes | PurePath | Enum | torch.dtype | None):
            if not (isinstance(value, str) and _DEVICE.fullmatch(value)):
                yield str(value) if isinstance(value, PurePath) else value
            return
        if id(value) in self._seen:
            return
        if depth > MAX_DEPTH:
            self.hidden.add(name)
            return
        self._seen[id(value)] = value
        if isinstance(value, torch.Tensor | np.ndarray):
            yield _some_of(value)
        elif isinstance(value, torch.nn.Module):
            yield repr(value), [_some_of(weights) for weights in value.parameters()]
        elif isinstance(value, FunctionType) and _is_users(value.__code__.co_filename):
            names = names | _names_in(code := value.__code__)
            self.logs |= _logs_in(code)
            yield None if code is self._own_code else _source(code) or _bytecode(code)
        elif inspect.isroutine(value) or isinstance(value, type):
            yield getattr(value, "__name__", None)
        parts = _parts_of(value, names)
        if not _is_described(value, parts):
            self.hidden.add(name)
        for part_name, part in parts:
            if not _PLACEMENT.search(part_name):
                yield from self._describe(part_name, part, names, depth + 1)


def _is_described(value: Any, parts: list[tuple[str, Any]]) -> bool:
    """Whether nothing of a value is left out, beyond what a model or an array always loses."""
    if isinstance(value, tuple | dict):
        return len(value) <= MAX_ITEMS
    arrays = torch.Tensor, np.ndarray, torch.nn.Module, torch.device
    if isinstance(value, (*arrays, partial, ModuleType, type)) or inspect.isroutine(value):
        return True
    attributes = getattr(value, "__dict__", {})
    return bool(attributes) and attributes.keys() <= dict(parts).keys()


def _parts_of(value: Any, names: set[str]) -> list[tuple[str, Any]]:
    """Each with its name, or with none."""
    if isinstance(value, tuple):
        return [("", item) for item in value[:MAX_ITEMS]]
    if isinstance(value, dict):
        items = value.items() if len(value) <= MAX_ITEMS else ()
        return sorted(((str(key), item) for key, item in items), key=lambda pair: pair[0])
    if isinstance(value, partial):
        return [("", value.func), ("", value.args), ("", value.keywords)]
    if isinstance(value, MethodType):
        return [("", value.__self__), ("", value.__func__)]
    if isinstance(value, FunctionType):
        wrapped = [("", value.__wrapped__)] if hasattr(value, "__wrapped__") else []
        return wrapped + (_variables(value) if _is_users(value.__code__.co_filename) else [])
    if isinstance(value, ModuleType) and not _is_users(getattr(value, "__file__", None)):
        return []
    attributes = dict(getattr(value, "__dict__", ()))
    kind = value if isinstance(value, type) else type(value)
    if kind.__module__ == "__main__" or _is_users(_file_of(kind)):
        attributes = {n: v for own in kind.__mro__[::-1] for n, v in vars(own).items()} | attributes
        names = names | {"__call__", "forward"}
        methods = [attributes[n] for n in names & attributes.keys()]
        names = names.union(*(_names_in(m.__code__) for m in methods if inspect.isfunction(m)))
    elif isinstance(value, type):
        return []
    return [(name, attributes[name]) for name in sorted(names & attributes.keys())]


def _variables(function: FunctionType) -> list[tuple[str, Any]]:
    """Its defaults, and what it reads of enclosing functions and of its module."""
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    found = {p.name: p.default for p in parameters if p.default is not p.empty}
    module = function.__globals__
    found |= {name: module[name] for name in _names_in(function.__code__) & module.keys()}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            found[name] = cell.cell_contents
    return sorted(found.items(), key=lambda pair: pair[0])


def _unwrap(function: Any) -> Any:
    """The plain function inside a partial, a method, a decorator or an object."""
    for _ in range(MAX_DEPTH):
        if isinstance(function, partial):
            function = function.func
        elif isinstance(function, MethodType):
            function = function.__func__
        elif isinstance(function, torch.nn.Module):
            function = function.forward
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif not inspect.isroutine(function):
            function = type(function).__call__
    return function


def _bytecode(value: Any) -> object:
    """Without file names and line numbers."""
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, list(map(_bytecode, value.co_consts))
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def _source(code: CodeType) -> str:
    try:
        return "".join(inspect.getsource(code).split())
    except (OSError, SyntaxError, TokenError):
        return ""


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(const) for const in code.co_consts if isinstance(const, CodeType))
    return set(code.co_names).union(*inner)


def _logs_in(code: CodeType) -> set[str]:
    """The variables and attributes that some code adds to, as in `seen.append(x)` or `+=`."""
    logs = set[str]().union(*(_logs_in(c) for c in code.co_consts if isinstance(c, CodeType)))
    for step, following in pairwise(dis.get_instructions(code)):
        is_added_to = isinstance(following.argval, str) and following.argval in _ADDS_TO
        is_set = step.opname in ("STORE_ATTR", "STORE_GLOBAL")
        if isinstance(step.argval, str) and (is_added_to or is_set):
            logs.add(step.argval)
    return logs


def _some_of(array: Any) -> object:
    """Its shape and a few of its values, which tell one model's weights from another's."""
    if isinstance(array, np.ndarray):
        return array.shape, array.flat[:MAX_ITEMS].tolist()
    if type(array) in (torch.Tensor, torch.nn.Parameter):  # a subclass may talk to other ranks
        with suppress(RuntimeError, TypeError):  # it is sparse, quantised or not loaded
            return tuple(array.shape), array.detach().flatten()[:MAX_ITEMS].tolist()
    return None


def _file_of(kind: type) -> str | None:
    return getattr(sys.modules.get(kind.__module__), "__file__", None)


def _is_users(file: str | None) -> bool:
    return bool(file) and not str(file).startswith((*_INSTALLED, "<frozen"))


def _digest(facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]
