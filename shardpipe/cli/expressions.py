"""Crops and fields, written on the command line as they are in Python. The text is never run."""

import argparse
import ast
import inspect
import re
from collections.abc import Sequence
from typing import Any

from shardpipe.crops import CROP_CLASSES, NAMED_CROPS
from shardpipe.errors import ShardpipeError, printable
from shardpipe.fields import FIELD_CLASSES

_MODULE = r"(?:sp\.|shardpipe\.)?"
_CALL_OR_STRING = re.compile(r"""\s*(?:[\w.]+\s*\(|["'])""")


def parse_crop(text: str) -> Any:
    """From `Letterbox(fill=0)`, or from a name alone: `random`, `letterbox`, `center_crop`."""
    name = re.sub(f"^{_MODULE}|[_-]", "", text.strip(" '\"").lower())
    if name in NAMED_CROPS:
        return name
    for kind in CROP_CLASSES:
        if name == kind.__name__.lower():
            return kind()
    if "(" not in text:
        raise _refusal(f"must be {', '.join(NAMED_CROPS)}, {_listed(CROP_CLASSES)}, not {text!r}")
    return _parse(text, CROP_CLASSES)


def parse_field(text: str) -> tuple[str, Any]:
    """From `image=jpg;png`, or from `targets=Boxes("txt", format="yolo")`."""
    name, equals, value = text.partition("=")
    if not equals or _CALL_OR_STRING.match(name):
        raise _refusal(f"""must be NAME=EXT, as caption=txt or 'seg=Mask("png")', not {text!r}""")
    return name.strip(), _parse(value, FIELD_CLASSES) if _CALL_OR_STRING.match(value) else value


def _parse(text: str, kinds: Sequence[type]) -> Any:
    """A string, or an object of one of the kinds."""
    try:
        node = ast.parse(text.strip(), mode="eval").body
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            return node.value
        return _object(node, kinds)
    except SyntaxError as error:
        raise _refusal(f"{text!r} is not written as in Python: {error.msg}") from None
    except (ShardpipeError, ArithmeticError, ValueError) as error:
        raise _refusal(f"in {text.strip()}: {str(error).rstrip('.')}") from None
    except (RecursionError, MemoryError):
        raise _refusal("it is nested too deeply") from None


def _object(node: ast.expr, kinds: Sequence[type]) -> Any:
    name = ast.unparse(node.func if isinstance(node, ast.Call) else node)
    kind = next((k for k in kinds if re.fullmatch(_MODULE + k.__name__, name, re.I)), None)
    if kind is None or not isinstance(node, ast.Call):
        raise ShardpipeError(f"{name} is not {_listed(kinds)}")
    values = list(map(_value, node.args))
    named: dict[str, Any] = {}
    for keyword in node.keywords:
        if keyword.arg is None or keyword.arg in named:
            raise ShardpipeError("each argument must be written out, and only once")
        is_crop = keyword.arg == "crop" and isinstance(keyword.value, ast.Call)
        value = keyword.value
        named[keyword.arg] = _object(value, CROP_CLASSES) if is_crop else _value(value)
    signature = inspect.signature(kind)
    try:
        signature.bind_partial(*values, **named)  # a misspelt name is worse than a missing one
        signature.bind(*values, **named)
    except TypeError as error:
        arguments = ", ".join(
            f"{p.name}=" if p.kind is p.KEYWORD_ONLY else p.name
            for p in signature.parameters.values()
        )
        raise ShardpipeError(f"{error}. The form is {kind.__name__}({arguments})") from None
    return kind(*values, **named)


def _value(node: ast.expr) -> Any:
    """Literals, and the fractions in which ratios and shares are often written."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Tuple(items) | ast.List(items):
            return tuple(map(_value, items))
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        case ast.BinOp(
            ast.Constant(int() | float() as above),
            ast.Div(),
            ast.Constant(int() | float() as below),
        ):
            return above / below
    raise ShardpipeError(
        f"{ast.unparse(node)} is not a number, a tuple, True, False, None or text in quotes. No "
        "code is run here. To keep a shell from removing quotes, put single ones around it all"
    )


def _listed(kinds: Sequence[type]) -> str:
    *others, last = (f"{kind.__name__}(...)" for kind in kinds)
    return f"{', '.join(others)} or {last}"


def _refusal(message: str) -> argparse.ArgumentTypeError:
    return argparse.ArgumentTypeError(printable(message))
