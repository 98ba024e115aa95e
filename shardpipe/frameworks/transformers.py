"""Loaders in the transformers Trainer, which would batch them again and replay them on resume."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest.mock import patch

import torch
import transformers
from accelerate.utils import recursively_apply  # type: ignore[import-untyped]
from transformers.trainer_utils import EvalLoopOutput

from shardpipe.errors import ShardpipeError
from shardpipe.frameworks.epochs import Epochs, checked_loader
from shardpipe.stream.base import cursor_of
from shardpipe.stream.loader import Loader
from shardpipe.stream.train import TrainStream
from shardpipe.stream.val import ValStream

__all__ = ["Trainer"]

Batch = Mapping[str, Any]


class Trainer(transformers.Trainer):
    """A transformers Trainer whose `train_dataset` and `eval_dataset` are shardpipe loaders.

        def add_inputs(batch):
            return batch | {"pixel_values": batch["image"] / 255, "labels": batch["cls"]}

        train = Loader(TrainStream(..., batch_transform=add_inputs))
        val = Loader(ValStream(..., batch_transform=add_inputs))
        Trainer(model, arguments, train_dataset=train, eval_dataset=val).train()

    It takes the arguments of `transformers.Trainer`, but the streams set the batch sizes, so
    `data_collator` and the `dataloader_*` arguments have no effect. Keys that the model does not
    take are dropped, unless `remove_unused_columns=False`. Checkpoints hold the training loader's
    position, so a resume reads no batch twice. Evaluation leaves out fillers.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.args.batch_eval_metrics:
            raise ShardpipeError(
                "batch_eval_metrics=True needs a DataLoader prepared by Accelerate. Leave it off, "
                "and save memory with preprocess_logits_for_metrics."
            )
        if self.train_dataset is not None:
            loader = checked_loader("train_dataset", self.train_dataset, TrainStream)
            self.args.per_device_train_batch_size = max(cursor_of(loader.stream).source.batch_sizes)
            self._train_batch_size = self.args.train_batch_size  # for the Trainer's own reports
        self.add_callback(ShardpipePosition)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if hasattr(transformers.Trainer, "get_resumed_dataloader"):
            return super().train(*args, **kwargs)
        # Releases without that hook, which are all that Python 3.10 has, call Accelerate outright.
        with patch("transformers.trainer.skip_first_batches", self.get_resumed_dataloader):
            return super().train(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        loader = checked_loader("train_dataset", self.train_dataset, TrainStream)
        return _Inputs(loader, len(loader), self._arguments_of)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return _Inputs(dataloader.loader, len(dataloader) - num_batches, self._arguments_of)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if isinstance(eval_dataset, str) and isinstance(self.eval_dataset, dict):
            eval_dataset = self.eval_dataset[eval_dataset]
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        return checked_loader("eval_dataset", given, ValStream)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return checked_loader("test_dataset", test_dataset, ValStream)

    def num_examples(self, dataloader: Any) -> int:
        return len(cursor_of(dataloader.loader.stream).source)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        """The stock loop, with a gather that allows for short batches and drops fillers."""
        valid = torch.empty(0)

        def arguments_of(batch: Batch) -> Batch:
            nonlocal valid
            if "valid" not in batch:
                raise ShardpipeError('Evaluation needs batch["valid"]. Keep it in batch_transform.')
            valid = batch["valid"].to(self.args.device, torch.int64)
            return self._arguments_of(batch)

        def of_all_ranks(rows: torch.Tensor) -> Any:
            padded = self.accelerator.pad_across_processes(rows[: len(valid)].contiguous(), dim=0)
            return self.accelerator.gather(padded)

        def gather(tensors: Any) -> Any:
            kept = of_all_ranks(valid).bool()
            return recursively_apply(lambda rows: of_all_ranks(rows)[kept], tensors)

        # The loop repeats a batch's loss this many times, and `gather` keeps one for each sample.
        self.args.per_device_eval_batch_size = max(cursor_of(dataloader.stream).source.batch_sizes)
        self.gather_function = gather
        inputs: Any = _Inputs(dataloader, len(dataloader), arguments_of)
        return super().evaluation_loop(inputs, *args, **kwargs)

    def _arguments_of(self, batch: Batch) -> Batch:
        if not self.args.remove_unused_columns:
            return batch
        self._set_signature_columns_if_needed()
        names = self._signature_columns or ()
        if not (arguments := {name: batch[name] for name in batch if name in names}):
            raise ShardpipeError(
                f"The batch has {', '.join(batch)}, and the model takes none of them. Add its "
                "arguments with the stream's batch_transform."
            )
        return arguments


class _Inputs(Epochs):
    """Epochs of a set length, with each batch turned into the model's arguments."""

    def __init__(self, loader: Loader, count: int, convert: Callable[[Batch], Batch]) -> None:
        super().__init__(loader, lambda: count)
        self._convert = convert

    def __iter__(self) -> Iterator[Batch]:
        return map(self._convert, super().__iter__())


class ShardpipePosition(transformers.TrainerCallback):
    """A callback that keeps the position in trainer_state.json, under this class's name.

    The name must therefore never change.
    """

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        loader = kwargs["train_dataloader"].loader
        state.stateful_callbacks[type(self).__name__] = loader.state_dict()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not state.global_step or args.ignore_data_skip:
            return
        if (saved := state.stateful_callbacks.get(type(self).__name__)) is None:
            raise ShardpipeError(
                "The checkpoint was not saved by shardpipe's Trainer, so it has no position in the "
                "data. Pass ignore_data_skip=True to start the data from its beginning."
            )
        kwargs["train_dataloader"].loader.load_state_dict(saved)
