"""A position in the training order, as the JSON that goes into checkpoints."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from shardpipe.errors import ShardpipeError, whole_number

STATE_FORMAT = 1
PLAN_VERSION = 1

Identity = Mapping[str, int | str]  # all that the order depends on, bar the global batch size

_MEANINGS = {
    "stream": "kind of stream",
    "samples": "number of samples",
    "selection": "choice of samples and picture (see fields=)",
    "buckets": "bucket set",
}


class Position(NamedTuple):
    """Rows handed over in an epoch, by all ranks together. A fresh run is at (0, 0)."""

    epoch: int = 0
    rows: int = 0
    global_batch_size: int = 0  # of the order that `rows` counts into

    def batch_number(self, global_batch_size: int, rows_per_batch: int, epoch_length: int) -> int:
        """How many batches a rank has behind it since epoch 0, on this topology."""
        if self.rows and self.global_batch_size != global_batch_size:
            raise ShardpipeError(
                f"The state is part-way through an epoch with a global batch size of "
                f"{self.global_batch_size}, and this stream's is {global_batch_size}. Pass "
                f"global_batch_size={self.global_batch_size}, or resume from the end of an epoch."
            )
        batches, rest = divmod(self.rows, rows_per_batch)
        if rest:
            raise ShardpipeError(
                f"The state is {self.rows % global_batch_size} rows into a global batch, and "
                f"batch_size x world_size = {rows_per_batch} does not divide that. Resume on the "
                "topology that saved it, or from a state saved between optimiser steps."
            )
        if batches >= epoch_length:
            raise ShardpipeError(f"The state is damaged: no epoch has {self.rows} rows.")
        return self.epoch * epoch_length + batches


def save(identity: Identity, position: Position) -> dict[str, Any]:
    return {"format": STATE_FORMAT, "plan": PLAN_VERSION, **identity, **position._asdict()}


def load(state: object, identity: Identity) -> Position:
    """The position in a saved state, if the state belongs to the same order."""
    if not isinstance(state, Mapping) or not {"format", "plan"} <= state.keys():
        raise ShardpipeError("This is not a shardpipe state. Pass what state_dict() returned.")
    if (state["format"], state["plan"]) != (STATE_FORMAT, PLAN_VERSION):
        raise ShardpipeError(
            f"The state has format {state['format']!r} and plan {state['plan']!r}; this release "
            f"knows format {STATE_FORMAT} and plan {PLAN_VERSION}. Upgrade shardpipe."
        )
    names = [name for name in identity if state.get(name) != identity[name]]
    if "dataset" in names and "selection" in names:
        names.remove("selection")  # follows from the dataset, and would mislead
    if names:
        differences = "; ".join(
            f"another {_MEANINGS.get(name, name)} ({state.get(name)!r}, here {identity[name]!r})"
            for name in names
        )
        raise ShardpipeError(f"The state was saved with {differences}.")
    return Position(
        *(whole_number(f"The state's {name}", state.get(name), 0) for name in Position._fields)
    )
