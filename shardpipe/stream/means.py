"""Per-sample values to means over all ranks, with the padding rows left out."""

import math
from typing import Any

import torch
import torch.distributed as dist

from shardpipe.errors import ShardpipeError, one_of
from shardpipe.machine import launched_as
from shardpipe.stream.topology import has_process_group, parse_group, uses_xla

Totals = dict[str, list[float]]  # by name: the sum of the valid rows, and their count


class Means:
    """Validation metrics in which every sample counts once, at any world size.

    Validation batches have different numbers of valid rows, so a mean of batch means would depend
    on the world size. This class sums the valid rows of all ranks, and leaves out padding rows.

    ```python
    means = Means()
    for batch in val_loader:
        losses = cross_entropy(model(batch["image"]), batch["cls"], reduction="none")
        means.update(batch["valid"], loss=losses)
    print(means.compute()["loss"])  # on every rank
    means.reset()
    ```

    Args:
        group: The data-parallel process group, if you gave the stream one. The default is all
            ranks.
        distributed: False gives the means of this process alone.
    """

    def __init__(self, *, group: Any = None, distributed: bool = True) -> None:
        one_of("distributed", distributed, True, False)
        self._distributed = distributed
        self._group = None if group is None else parse_group(group)
        self._totals: dict[str, torch.Tensor] = {}  # on the values' device, so `update` never waits

    def update(self, valid: torch.Tensor, /, **values: torch.Tensor) -> None:
        """Add a batch's values, without waiting for the GPU.

        The sums stay on the values' device, in float64, or in float32 on Apple's GPUs.

        Args:
            valid: The batch's `valid`, with one bool for each row.
            **values: For each metric's name, a tensor with one value for each row.
        """
        valid = torch.as_tensor(valid)
        if valid.dtype != torch.bool or valid.ndim != 1:
            raise ShardpipeError(
                f'The first argument must be batch["valid"], one bool for each row, not '
                f"{valid.dtype} of shape {tuple(valid.shape)}."
            )
        totals = {name: _sum_valid(name, torch.as_tensor(v), valid) for name, v in values.items()}
        for name, total in totals.items():
            self._totals[name] = total + self._totals.get(name, 0)

    def compute(self) -> dict[str, float]:
        """Return the mean under each name. Every rank must call this, and all get the same result.

        A name that has no valid row gets NaN. Under a launcher, this needs a process group, unless
        you passed `distributed=False`.
        """
        ranks = self._gather({name: total.tolist() for name, total in self._totals.items()})
        means = {}
        for name in dict.fromkeys(name for totals in ranks for name in totals):
            total, count = map(sum, zip(*(t[name] for t in ranks if name in t), strict=True))
            means[name] = total / count if count else math.nan
        return means

    def reset(self) -> None:
        """Forget all batches, before the next validation."""
        self._totals.clear()

    def _gather(self, own: Totals) -> list[Totals]:
        if self._distributed and has_process_group():
            ranks = [own] * dist.get_world_size(self._group)
            dist.all_gather_object(ranks, own, self._group)
            return ranks
        if self._distributed and (uses_xla() or (launched_as() or (0, 1))[1] > 1):
            raise ShardpipeError(
                "These means would cover only this rank, because there is no process group to "
                "reach the others. Call torch.distributed.init_process_group() first, or pass "
                "Means(distributed=False) for this rank's own."
            )
        return [own]


def _sum_valid(name: str, value: torch.Tensor, valid: torch.Tensor) -> torch.Tensor:
    if value.shape != valid.shape:
        raise ShardpipeError(
            f'"{name}" must have one value for each of the {len(valid)} rows, not shape '
            f'{tuple(value.shape)}. Pass reduction="none" to a loss, and reduce all other axes.'
        )
    dtype = torch.float32 if value.is_mps else torch.float64  # Apple's GPUs have no float64
    valid = valid.to(value.device, non_blocking=not value.is_cpu)
    kept = torch.where(valid, value.detach().to(dtype), 0)  # a product would keep padding's NaN
    return torch.stack([kept.sum(), valid.sum(dtype=dtype)])
