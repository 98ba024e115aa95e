"""The finite, unshuffled stream."""

from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

from torch.utils.data import get_worker_info

from shardpipe.plan import state
from shardpipe.plan.state import Identity, Position
from shardpipe.stream.base import Stream
from shardpipe.stream.guard import refuse_batching
from shardpipe.stream.schedule import ValSchedule
from shardpipe.stream.topology import Topology


class ValStream(Stream):
    """One pass over this rank's stretch of the data, in stored order.

    Over all ranks, the valid rows hold every sample once, in its nearest bucket. All ranks get the
    same number of batches. docs/streams.md describes the arguments and the batches.
    """

    @property
    def steps_per_epoch(self) -> int:
        return len(self)

    @property
    def batches_per_step(self) -> int:
        return 1

    def __len__(self) -> int:
        return self._schedule().length(Position())

    def state_dict(self) -> dict[str, Any]:
        """Every pass starts at the beginning, so the state only names the data."""
        return state.save(self._identity(), Position())

    def load_state_dict(self, state_dict: Mapping[str, Any], *, new_phase: bool = False) -> None:
        state.load(state_dict, self._identity(), new_phase)

    def __iter__(self) -> Iterator[Any]:
        refuse_batching()
        worker = get_worker_info()
        first, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        return self._make(self._schedule().positions(Position(0, Fraction(first)), stride))

    def _identity(self) -> Identity:
        return {"stream": "validation", **super()._identity()}

    def _new_schedule(self, topology: Topology) -> ValSchedule:
        return ValSchedule(self._selection, topology, self._batch_sizes)
