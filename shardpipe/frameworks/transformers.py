"""Loaders in the transformers Trainer, which would batch them again and replay them on resume."""

import inspect
import math
from collections import deque
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from transformers.trainer_utils import EvalLoopOutput

from shardpipe.errors import ShardpipeError
from shardpipe.frameworks.batches import (
    Batch,
    Inputs,
    ModelInputs,
    Signature,
    check_loader,
    epoch_lengths,
)
from shardpipe.frameworks.evaluation import EvaluationResults
from shardpipe.frameworks.weights import load_renamed
from shardpipe.stream.base import cursor_of
from shardpipe.stream.loader import Loader
from shardpipe.stream.topology import uses_xla
from shardpipe.stream.train import TrainStream
from shardpipe.stream.val import ValStream

__all__ = ["Trainer"]

MAX_PLANNED_EPOCHS = 1000  # to count a run's steps; later ones count as the last of these

# A vision-language model returns these only for a batch that has images, and not by its rows.
_ENCODER_OUTPUTS = "image_outputs", "video_outputs"

_UNSUPPORTED = {
    "batch_eval_metrics": "needs a DataLoader prepared by Accelerate. Leave it off, and save "
    "memory with preprocess_logits_for_metrics.",
    "auto_find_batch_size": "cannot change a stream. Leave it off, and lower its batch_size.",
}


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` whose `train_dataset` and `eval_dataset` are shardpipe loaders.

    ```python
    def add_inputs(batch):
        return batch | {"pixel_values": batch["image"] / 255, "labels": batch["cls"]}


    train = Loader(TrainStream(..., batch_transform=add_inputs))
    val = Loader(ValStream(..., batch_transform=add_inputs))
    Trainer(model, arguments, train_dataset=train, eval_dataset=val).train()
    ```

    Padding rows and rejected rows reach no loss and no metric. An epoch is the stream's, and
    checkpoints hold its position, so a resume on any number of ranks loses and repeats no sample.

    Args:
        *args: Those of `transformers.Trainer`.
        **kwargs: Those of `transformers.Trainer`. `train_dataset` is a `Loader` of a `TrainStream`,
            and `eval_dataset` is a `Loader` of a `ValStream`, or a dict of those.

    It needs the `transformers` extra.

    - The streams set the batch sizes, so `data_collator` and `dataloader_*` have no effect.
    - The model gets the keys that it names. If it has `**kwargs`, it also gets all that
      `batch_transform` adds, such as those of a padding-free batch. With
      `remove_unused_columns=False`, it gets every key.
    - Rows that are not valid are left out before `batch_transform` runs, so a batch may be short.
      Every valid row of a step counts the same. Among several ranks, one with no valid row runs
      another batch, whose loss counts for nothing. Only a model whose `forward` names `valid` gets
      whole training batches, and masks them itself.
    - Reject samples in `transform`. If `batch_transform` sets `valid` to False for a row that the
      model would use all the same, that is an error.
    - Under `Packs`, a row is a sample, and each epoch has its own number of steps. A batch whose
      samples share a row of `input_ids` is refused unless its `position_ids`, or a 4D mask, keep
      them apart. The model is called with `use_cache=False`, since a cache would join them.
    - The position is saved in `trainer_state.json`. `ignore_data_skip=True` restarts the data.
    - A resume and `load_best_model_at_end` also load weights that were saved under other names than
      the model's, as those of Qwen2-VL are. The stock Trainer only logs that they are missing.
    - `compute_metrics` and `predict` get each sample once, in batch order. `eval_loss` weights each
      batch by its valid rows, or under `Packs` by its labels that are not -100. Labels that are
      lists, as a detector's are, come whole, and a padding-free batch is one row.
    - `batch_eval_metrics`, `auto_find_batch_size` and DeepSpeed's sequence parallelism are refused.
    - On several CPU processes, use transformers 5.20 or later, since 4.57 cannot reload its
      optimizer there.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name, reason in _UNSUPPORTED.items():
            if getattr(self.args, name):
                raise ShardpipeError(f"{name}=True {reason}")
        if self.train_dataset is not None:
            loader = self._loader("train_dataset", self.train_dataset, TrainStream)
            self.args.per_device_train_batch_size = max(cursor_of(loader.stream).source.batch_sizes)
            self._train_batch_size = self.args.train_batch_size  # for the Trainer's own reports
        self._weights: deque[torch.Tensor | float] = deque()  # of the present step's batches
        self._put_position_first()

    def get_train_dataloader(self) -> Any:
        return self._run

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if isinstance(eval_dataset, str) and isinstance(self.eval_dataset, dict):
            eval_dataset = self.eval_dataset[eval_dataset]
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        return self._loader("eval_dataset", given, ValStream)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._loader("test_dataset", test_dataset, ValStream)

    def num_examples(self, dataloader: Any) -> int:
        return len(cursor_of(dataloader.loader.stream).source)

    def set_initial_training_values(self, args: Any, *more: Any, **named: Any) -> Any:
        """The Trainer would work out a resumed run's place from its steps, at today's batch size.

        Told of one step an epoch, it skips no batch, and runs our epochs until the steps are done.
        """
        _, _, *reported, steps = super().set_initial_training_values(args, *more, **named)
        steps = steps if args.max_steps > 0 else self._run.total_steps(args)
        return steps, 1, *reported, steps

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        """A step's batches. Their losses are weighted so that every valid row counts the same."""
        step: list[Inputs] = list(islice(epoch_iterator, num_batches))
        _, items = super().get_batch_samples(map(_counted_labels, step), num_batches, device)
        weights: list[Any] = [float(inputs.rows > 0) for inputs in step]
        if "valid" in self._signature.names:
            weights = [1.0] * len(step)
        elif items is None and step:  # else the model divides by the items of the whole step
            shares = torch.tensor([inputs.share for inputs in step], device=device)
            mean = self.accelerator.gather(shares).mean()
            weights = [inputs.share / mean if inputs.rows else 0.0 for inputs in step]
        self._weights = deque(weights)
        items = items.clamp(min=1) if isinstance(items, torch.Tensor) else items
        return [inputs.arguments for inputs in step], items

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        weight = self._weights.popleft() if self._weights else 1.0
        if isinstance(weight, float) and not weight and self._runs_alone():
            return torch.zeros((), device=self.args.device)
        compute_loss = self.compute_loss  # which may be a subclass's

        def weighted_loss(*args: Any, **kwargs: Any) -> Any:
            loss: Any = compute_loss(*args, **kwargs)
            return (loss[0] * weight, *loss[1:]) if isinstance(loss, tuple) else loss * weight

        with patch.object(self, "compute_loss", weighted_loss):
            return super().training_step(*args, **kwargs)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """The stock loop prepares and runs the model, but is given no result to gather."""
        given = ModelInputs(dataloader, self._signature, dataloader.__len__)
        rank = cursor_of(dataloader.stream).topology().rank
        results, batches = EvaluationResults(self, rank, given.is_packed), _EvaluationPass(given)
        prediction_step, count_items = self.prediction_step, self._get_num_items_in_batch

        def noted_step(model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
            if not batches.rows and self._runs_alone():
                return None, None, None
            results.add(
                batches.rows, inputs, *prediction_step(model, dict(inputs), *args, **kwargs)
            )
            return None, None, None

        def own_items(*args: Any) -> Any:
            """The Trainer divides the count among the ranks that it takes to have added to it."""
            return None if (items := count_items(*args)) is None else items * self.get_tp_size()

        if ignore_keys is None:
            config = getattr(self.model, "config", None)
            usual = getattr(config, "keys_to_ignore_at_inference", ["cache", "past_key_values"])
            ignore_keys = [*usual, *_ENCODER_OUTPUTS]
        own_loss = {"average_tokens_across_devices": False, "include_for_metrics": []}
        with (
            patch.multiple(self, prediction_step=noted_step, _get_num_items_in_batch=own_items),
            patch.dict(vars(self.args), own_loss),
        ):
            loop: Any = super().evaluation_loop
            stock = loop(batches, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        return results.output(metric_key_prefix, stock.metrics)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        loader = self._loader("train_dataset", self.train_dataset, TrainStream)
        self._run = _TrainingRun(loader, self._signature)
        if checkpoint := kwargs.get("resume_from_checkpoint"):
            path = Path(checkpoint, "trainer_state.json")
            if path.is_file() and not self.args.ignore_data_skip:
                self._run.resume(transformers.TrainerState.load_from_json(str(path)))
        return super()._inner_training_loop(*args, **kwargs)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> Any:
        """Releases that lack this method ask for the length of each epoch themselves."""
        batches = len(self._run)
        steps = math.ceil(batches / self.args.gradient_accumulation_steps)
        kwargs |= {"steps_in_epoch": batches, "num_update_steps_per_epoch": steps}
        return super()._run_epoch(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self._checkpoint = resume_from_checkpoint
        super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        self._checkpoint = str(self.state.best_model_checkpoint)
        super()._load_best_model()

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        super()._issue_warnings_after_load(load_renamed(self.model, self._checkpoint, load_result))

    def _load_callback_state(self) -> None:
        super()._load_callback_state()  # which may add callbacks again, at the end
        self._put_position_first()

    def _put_position_first(self) -> None:
        """Another callback may save a checkpoint, as that of `enable_jit_checkpoint` does."""
        self.remove_callback(ShardpipePosition)
        self.callback_handler.callbacks.insert(0, ShardpipePosition())

    def _runs_alone(self) -> bool:
        """Whether a batch may be passed over: no other rank, and no scaler, waits for it."""
        waits = self.accelerator.scaler is not None or self.is_deepspeed_enabled
        return self.args.world_size == 1 and not waits

    @cached_property
    def _signature(self) -> Signature:
        self._set_signature_columns_if_needed()
        model: Any = getattr(self.model, "get_base_model", lambda: self.model)()  # under PEFT
        has_kwargs = inspect.getfullargspec(inspect.unwrap(model.forward)).varkw is not None
        names = frozenset[str](self._signature_columns or ())
        return Signature(names, has_kwargs, self.args.remove_unused_columns)

    def _loader(self, name: str, value: object, kind: type[TrainStream | ValStream]) -> Loader:
        """A checked loader, at the data-parallel rank. Ranks of one replica get the same batch."""
        loader = check_loader(name, value, kind)
        config = getattr(self.accelerator, "parallelism_config", None)
        if getattr(config, "sp_size", 1) > 1:
            raise ShardpipeError(
                "DeepSpeed's sequence parallelism needs a DataLoader. Use cp_size, not sp_size."
            )
        if not uses_xla():  # under its SPMD, the Trainer is rank 0 of 1 on every machine
            mesh: Any = getattr(self.model, "_device_mesh", None)
            stages = mesh["pp"].size() if mesh and "pp" in (mesh.mesh_dim_names or ()) else 1
            stage = self.args.world_size // stages
            replica = self.get_tp_size() * getattr(config, "cp_size", 1)
            ranks = cursor_of(loader.stream).ranks
            ranks.follow_trainer(self.args.process_index % stage // replica, stage // replica)
        return loader


def _counted_labels(inputs: Inputs) -> Batch:
    """Those of a batch that only stands in are no items of the step."""
    labels = {k: v for k, v in inputs.arguments.items() if k in ("labels", "shift_labels")}
    if inputs.rows or not all(map(torch.is_tensor, labels.values())):
        return inputs.arguments
    return {
        name: torch.full(value.shape, -100, device=value.device) for name, value in labels.items()
    }


class _EvaluationPass:
    """An evaluation's arguments, with the valid rows of the latest."""

    def __init__(self, inputs: ModelInputs) -> None:
        self._inputs, self.loader, self.rows = inputs, inputs.loader, 0

    def __len__(self) -> int:
        return len(self._inputs)

    def __iter__(self) -> Iterator[Batch]:
        for inputs in self._inputs:
            self.rows = inputs.rows
            yield inputs.arguments


class _TrainingRun(ModelInputs):
    """One call of `train`. Each loop goes to the end of the stream's epoch."""

    def __init__(self, loader: Loader, signature: Signature) -> None:
        super().__init__(loader, signature, lambda: next(epoch_lengths(loader)))
        self._first_epoch, self._steps_done = loader.epoch, 0
        self._left = self._whole = 1  # batches of the present epoch

    def __iter__(self) -> Iterator[Inputs]:
        self._measure_epoch()
        for inputs in super().__iter__():
            self._left -= 1
            yield inputs

    def resume(self, state: Any) -> None:
        if (saved := state.stateful_callbacks.get(ShardpipePosition.__name__)) is None:
            if not state.global_step:
                return
            raise ShardpipeError(
                "The checkpoint was not saved by shardpipe's Trainer, so it has no position in the "
                "data. Pass ignore_data_skip=True to start the data from its beginning."
            )
        self.loader.load_state_dict(saved)
        self._measure_epoch()
        self._first_epoch, self._steps_done = 0, state.global_step
        self._first_epoch = max(0, round(self.epochs_done() - (state.epoch or 0)))

    def epochs_done(self) -> float:
        return self.loader.epoch - self._first_epoch + (1 - self._left / self._whole) % 1

    def total_steps(self, args: transformers.TrainingArguments) -> int:
        """Those of the checkpoint, and those that lead from there to `num_train_epochs`."""
        accumulation, steps = args.gradient_accumulation_steps, self._steps_done
        epochs = args.num_train_epochs - (self.loader.epoch - self._first_epoch)
        planned = max(0, min(math.ceil(epochs), MAX_PLANNED_EPOCHS))
        for number, batches in enumerate(islice(epoch_lengths(self.loader), planned)):
            whole = batches if number else max(batches, len(self.loader))
            unwanted = int(round(max(0, number + 1 - epochs) * whole, 6))  # of a fractional epoch
            steps += (last := math.ceil(max(0, batches - unwanted) / accumulation))
        return steps + math.ceil((epochs - planned) * last) if epochs > planned > 0 else steps

    def _measure_epoch(self) -> None:
        self._left = len(self)
        self._whole = max(self._left, len(self.loader))


class ShardpipePosition(transformers.TrainerCallback):
    """A callback that keeps the position in trainer_state.json, under this class's name.

    The name must therefore never change. A checkpoint from within a step has the weights, and so
    the position, from before it.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        run: _TrainingRun = kwargs["train_dataloader"]
        if args.max_steps > 0:
            steps = math.ceil(len(run.loader) / args.gradient_accumulation_steps)
            state.num_train_epochs = math.ceil(args.max_steps / steps)
        else:
            state.num_train_epochs = math.ceil(args.num_train_epochs)
        state.stateful_callbacks[type(self).__name__] = run.loader.state_dict()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        run: _TrainingRun = kwargs["train_dataloader"]
        state.epoch = run.epochs_done()
        state.stateful_callbacks[type(self).__name__] = run.loader.state_dict()
