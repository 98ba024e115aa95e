"""The seam through which large results are kept, for a machine's other ranks and for a restart."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

Value = TypeVar("Value")


class Store:
    """The results of pure functions. This one keeps none: `selection.stored` has one that does.

    A `series` names a function, and a `key` its arguments. Only the latest few results of a series
    are kept. `given` are objects that the caller has anyway: a result may hold them, and they are
    not kept with it. The arrays of a result may come back read-only.
    """

    def get(
        self, series: object, key: object, make: Callable[[], Value], given: Sequence[object] = ()
    ) -> Value:
        """The result that was kept, or else a new one."""
        return make()

    def find(self, series: object, key: object, given: Sequence[object] = ()) -> Any:
        """The result that was kept, or else None."""
        return None


NO_STORE = Store()
