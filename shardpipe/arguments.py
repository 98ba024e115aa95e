"""The small objects that users give as arguments, such as `Letterbox(fill=0)`.

They are written like frozen dataclasses, but must not pass for ones: Hydra turns any dataclass that
it has built inside a list or a dict back into a config.
"""

import inspect
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

__all__ = ["frozen", "given_arguments", "replace"]

T = TypeVar("T")

if TYPE_CHECKING:
    from dataclasses import dataclass as frozen
else:

    def frozen(cls):
        """Like `dataclass(frozen=True)`, except that a subclass inherits no fields."""
        del dataclass(frozen=True)(cls).__dataclass_fields__
        return cls


def given_arguments(value: object) -> dict[str, Any]:
    """Those that differ from their defaults, by name."""
    parameters = inspect.signature(type(value)).parameters.values()
    return {
        p.name: getattr(value, p.name) for p in parameters if getattr(value, p.name) != p.default
    }


def replace(value: T, **changes: Any) -> T:
    """A copy with some arguments changed."""
    return type(value)(**given_arguments(value) | changes)
