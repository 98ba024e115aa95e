"""Packs in the transformers Trainer and in Lightning, whose epochs then differ in length."""

import io
from itertools import chain

import lightning as L
import numpy as np
import pytest
import torch
from support import write_tar
from support.stock_models import arguments, llama

import shardpipe as sp
from shardpipe.frameworks.lightning import DataModule
from shardpipe.frameworks.transformers import Trainer

pytestmark = pytest.mark.filterwarnings("ignore")

LENGTHS = np.random.default_rng(1).integers(2, 10, 23).tolist()
ALL = list(range(23))


@pytest.fixture(autouse=True)
def _with_tokens(tmp_path, monkeypatch):
    """Each sample's tokens count up from its number."""
    monkeypatch.chdir(tmp_path)
    members = {}
    for number, length in enumerate(LENGTHS):
        np.save(file := io.BytesIO(), np.arange(number, number + length))
        members[f"{number}.npy"] = file.getvalue()
    write_tar("tokens.tar", members)


def padding_free(batch):
    ids, places = batch["tokens"][None], batch["position_ids"][None]
    return {"input_ids": ids, "position_ids": places, "labels": ids.masked_fill(places == 0, -100)}


def loader(kind=sp.TrainStream, **options):
    fields = {"tokens": sp.Field("npy", collate="concat")}
    usual = {"batch_size": 2, "batch_transform": padding_free, "fields": fields}
    stream = kind(
        options.pop("source", "tokens.tar"), buckets=sp.Packs("tokens", 12), **usual | options
    )
    return sp.Loader(stream, num_workers=0)


def valid_numbers(batch):
    return [int(key) for key, valid in zip(batch["__key__"], batch["valid"], strict=True) if valid]


def epochs_of(count, **options):
    """The valid samples of each batch of each epoch."""
    plain = loader(batch_transform=None, **options)
    return [list(map(valid_numbers, plain)) for _ in range(count)]


def varying():
    """A source whose epochs draw other samples, and so have other numbers of packs."""
    return sp.Dataset("tokens.tar").repeat(0.6)


def watch(model):
    seen = []

    def note(_, __, given):
        seen.append(given["input_ids"][given["position_ids"] == 0].tolist())

    model.register_forward_pre_hook(note, with_kwargs=True)
    return seen


def alone(model, number):
    ids = torch.arange(number, number + LENGTHS[number])[None]
    return model(input_ids=ids, labels=ids)


@pytest.mark.parametrize("counts_tokens", [True, False])
def test_a_model_learns_what_it_would_from_single_samples(counts_tokens):
    """A model that takes its own batch's mean gets each batch weighted by its samples."""
    model, options = llama(), {"batch_size": 1, "global_batch_size": 5}
    model.config.use_cache, model.accepts_loss_kwargs = True, counts_tokens
    plain = {"lr_scheduler_type": "constant", "max_grad_norm": 0, "use_cache": True}
    given = arguments(gradient_accumulation_steps=5, **plain)
    Trainer(model, given, train_dataset=loader(**options)).train()

    (batches,), expected = epochs_of(1, **options), llama()
    assert [] in batches  # a pack of padding rows
    optimizer = torch.optim.SGD(expected.parameters(), 0.1)
    for start in range(0, len(batches), 5):
        step = list(filter(None, batches[start : start + 5]))
        for group in [list(chain(*step))] if counts_tokens else step:
            weight = len(group) / sum(map(len, step)) / sum(LENGTHS[n] - 1 for n in group)
            sum(alone(expected, n).loss * (LENGTHS[n] - 1) * weight for n in group).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=1e-5, rtol=0)


def test_the_trainer_takes_each_epochs_own_steps_and_resumes():
    epochs = epochs_of(3, source=varying(), batch_size=1)
    assert len(set(map(len, epochs))) > 1
    given = arguments(num_train_epochs=3, save_strategy="steps", save_steps=9)
    for checkpoint, done in (None, 0), ("out/checkpoint-9", 9):
        seen = watch(model := llama())
        trainer = Trainer(model, given, train_dataset=loader(source=varying(), batch_size=1))
        trainer.train(resume_from_checkpoint=checkpoint)
        assert seen == list(chain(*epochs))[done:]
        assert (trainer.state.global_step, trainer.state.epoch) == (sum(map(len, epochs)), 3)


def test_evaluation_gets_each_sample_once_with_its_own_logits():
    model = llama()
    result = Trainer(model, arguments()).predict(loader(sp.ValStream))
    batches = list(map(valid_numbers, loader(sp.ValStream, batch_transform=None)))
    assert sorted(chain(*batches)) == ALL
    losses, labels = [alone(model, n).loss.item() for n in ALL], np.array(LENGTHS) - 1
    assert result.metrics["test_loss"] == pytest.approx(np.average(losses, weights=labels), 1e-6)
    for numbers, logits in zip(batches, result.predictions, strict=True):
        expected = torch.cat([alone(model, number).logits[0] for number in numbers]).detach()
        assert logits[: len(expected)] == pytest.approx(expected.numpy(), abs=1e-5)


@pytest.mark.parametrize(
    "inputs",
    [
        lambda batch: {k: v for k, v in padding_free(batch).items() if k != "position_ids"},
        lambda batch: padding_free(batch) | {"position_ids": batch["position_ids"]},
        lambda batch: padding_free(batch) | {"attention_mask": torch.ones(1, len(batch["tokens"]))},
    ],
)
def test_arguments_that_would_attend_across_samples_are_refused(inputs):
    with pytest.raises(sp.ShardpipeError, match="would attend across"):
        Trainer(llama(), arguments(), train_dataset=loader(batch_transform=inputs)).train()


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.seen, self.validated = [], []

    def training_step(self, batch):
        self.seen.append((self.current_epoch, valid_numbers(batch)))
        return self.weight.sum()

    def validation_step(self, batch):
        self.validated += valid_numbers(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def test_lightning_ends_each_epoch_with_the_streams_and_resumes():
    epochs = epochs_of(3, source=varying(), batch_size=1)
    expected = [(epoch, batch) for epoch, batches in enumerate(epochs) for batch in batches]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    for checkpoint, done in (None, 0), ("step=9.ckpt", 9):
        saver = L.pytorch.callbacks.ModelCheckpoint(
            ".", "{step}", every_n_train_steps=9, save_top_k=-1
        )
        train = loader(source=varying(), batch_size=1, batch_transform=None)
        data = DataModule(train, loader(sp.ValStream, batch_transform=None))
        trainer = L.Trainer(max_epochs=3, callbacks=[saver], num_sanity_val_steps=0, **quiet)
        trainer.fit(module := Module(), datamodule=data, ckpt_path=checkpoint)
        assert module.seen == expected[done:]
        assert done or sorted(module.validated) == sorted(3 * ALL)
