"""The results of a transformers evaluation, gathered whole from every replica of the model.

The stock gather pads and cuts tensors along their first axis, which is not the rows of a
detector's labels, nor of a padding-free batch.
"""

from collections.abc import Mapping
from functools import reduce
from itertools import chain
from math import nan
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from accelerate.utils import gather_object  # type: ignore[import-untyped]
from transformers.trainer_pt_utils import nested_concat, nested_numpify
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from shardpipe.runtime.transfer import map_leaves


class _Predictions(NamedTuple):
    """Of one batch on one rank."""

    rank: int  # the data-parallel one
    rows: int
    weight: int  # of its loss
    loss: float | None
    predictions: Any
    labels: Any
    inputs: Any


class EvaluationResults:
    """Takes each step's results on every rank, and works out the metrics from those of all."""

    def __init__(self, trainer: transformers.Trainer, rank: int, is_packed: bool) -> None:
        self._trainer, self._rank, self._is_packed = trainer, rank, is_packed
        self._included = trainer.args.include_for_metrics
        self._results: list[_Predictions] = []

    def add(
        self, rows: int, arguments: Mapping[str, Any], loss: Any, logits: Any, labels: Any
    ) -> None:
        trainer, inputs = self._trainer, None
        if logits is not None and trainer.preprocess_logits_for_metrics:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        if "inputs" in self._included:
            inputs = arguments[getattr(trainer.model, "main_input_name", "input_ids")]
        values = map_leaves(_to_numpy, (logits, labels, inputs))
        weight = rows
        if self._is_packed and torch.is_tensor(targets := arguments.get("labels")):
            weight = int((targets != -100).sum())  # a pack may be one long sample, or many short
        own = _Predictions(self._rank, rows, weight, None if loss is None else float(loss), *values)
        ranks: list[_Predictions] = gather_object([own] if rows else [])
        for rank in dict.fromkeys(result.rank for result in ranks):
            replica = [result for result in ranks if result.rank == rank]
            # Under context parallelism, each rank of a replica has a part of the loss.
            losses = [result.loss for result in replica if result.loss is not None]
            self._results.append(replica[0]._replace(loss=fmean(losses) if losses else None))

    def output(self, prefix: str, timings: dict[str, float]) -> EvalLoopOutput:
        trainer, results = self._trainer, self._results
        losses = self._join(
            [np.full(own.rows, own.loss, np.float32) for own in results if own.loss is not None]
        )
        predictions = self._join([own.predictions for own in results])
        labels = self._join([own.labels for own in results], by_row=True)
        metrics: dict[str, Any] = {}
        if trainer.compute_metrics and predictions is not None and labels is not None:
            inputs = self._join([own.inputs for own in results], by_row=True)
            shown = losses if "loss" in self._included else None
            given = transformers.EvalPrediction(predictions, labels, inputs, shown)
            metrics = denumpify_detensorize(trainer.compute_metrics(given))  # type: ignore[no-untyped-call]
        if losses is not None:
            metrics[f"{prefix}_loss"] = self._mean_loss()
        metrics = {f"{prefix}_{k.removeprefix(f'{prefix}_')}": v for k, v in metrics.items()}
        count = sum(own.rows for own in results)
        return EvalLoopOutput(predictions, labels, metrics | timings, count)

    def _mean_loss(self) -> float:
        pairs = [(own.loss, own.weight) for own in self._results if own.loss is not None]
        losses, weights = np.array(pairs, np.float64).T
        counted = weights > 0
        if self._trainer.args.logging_nan_inf_filter and np.isfinite(losses[counted]).any():
            counted &= np.isfinite(losses)
        return (
            float(np.average(losses[counted], weights=weights[counted])) if counted.any() else nan
        )

    def _join(self, batches: list[Any], by_row: bool = False) -> Any:
        if not batches or batches[0] is None:
            return None
        if not self._trainer.args.eval_do_concat_batches:
            return batches
        return _join_columns(batches) if by_row else reduce(nested_concat, batches)


def _join_columns(batches: list[Any]) -> Any:
    """A tuple holds several columns, and a list an entry for each row, as a detector's labels."""
    if isinstance(batches[0], tuple):
        return tuple(_join_columns(list(column)) for column in zip(*batches, strict=True))
    if isinstance(batches[0], list):
        return list(chain.from_iterable(batches))
    return reduce(nested_concat, batches)


def _to_numpy(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    whole = value.full_tensor() if hasattr(value, "full_tensor") else value  # of a DTensor
    return nested_numpify(whole.detach())  # type: ignore[no-untyped-call]
