"""The transformers Trainer with stock models, in one process."""

import json
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
import transformers
from support.stock_models import (
    KEPT,
    MODELS,
    arguments,
    as_classes,
    as_tokens,
    bert,
    llama,
    loader,
    reject,
    train_and_evaluate,
    watch,
    write_ids,
)

import shardpipe as sp
from shardpipe.frameworks.transformers import Trainer


@pytest.fixture
def shard(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_ids("ids.tar")


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("size", "accumulation"), [(4, 1), (1, 4)])
def test_a_model_learns_and_is_scored_as_if_only_valid_rows_were_there(
    shard, name, size, accumulation
):
    plain = {"lr_scheduler_type": "constant", "max_grad_norm": 0}
    options = plain | {"gradient_accumulation_steps": accumulation}
    got = train_and_evaluate(MODELS[name](), shard, size, **options)
    assert sorted(got["seen"]) == got["numbers"] == KEPT

    model, inputs = MODELS[name](), as_tokens if name == "llama" else as_classes
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    batches = list(
        loader(sp.TrainStream, shard, batch_size=size, transform=reject, batch_transform=None)
    )
    for first in range(0, len(batches), accumulation):
        rows = torch.cat([b["cls"][b["valid"]] for b in batches[first : first + accumulation]])
        if len(rows):
            model(**inputs({"cls": rows})).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    weights = torch.cat([p.detach().flatten() for p in model.parameters()])[::7].tolist()
    assert got["weights"] == pytest.approx(weights, abs=1e-5)
    assert got["loss"] == pytest.approx(
        model(**inputs({"cls": torch.tensor(KEPT)})).loss.item(), abs=1e-5
    )


def test_undecoded_fillers_are_left_out_and_the_loader_stays_as_it_was(shard):
    def numbered(batch):
        return as_tokens({"cls": torch.tensor(list(map(int, batch["cls"])))})

    train = loader(sp.TrainStream, shard, batch_size=5, decode=False, batch_transform=numbered)
    seen = watch(model := llama())
    Trainer(model, arguments(), train_dataset=train).train()
    assert sorted(seen) == list(range(23))
    assert [len(batch["labels"]) for batch in train] == [5] * 5


@pytest.mark.parametrize(
    ("before", "after", "step", "options", "samples"),
    [
        (2, 4, 4, {}, 23),
        (4, 2, 4, {}, 23),
        (2, 8, 12, {"num_train_epochs": 2}, 46),  # at an epoch's end
        (8, 1, 4, {"num_train_epochs": 3}, 69),
        (2, 3, 1, {"gradient_accumulation_steps": 4, "num_train_epochs": 2}, 46),
        (2, 4, 2, {"num_train_epochs": 1.5}, 35),
    ],
)
def test_epochs_are_whole_after_a_rescale(shard, before, after, step, options, samples):
    def train(size, checkpoint=None):
        seen, epochs = watch(model := llama()), []

        class Watch(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                if state.global_step == step:
                    control.should_save = control.should_training_stop = True

            def on_epoch_end(self, args, state, control, **_):
                epochs.append(state.epoch)

        data = loader(sp.TrainStream, shard, batch_size=size)
        trainer = Trainer(model, arguments(**options), train_dataset=data, callbacks=[Watch])
        trainer.train(checkpoint)
        return seen, epochs, trainer.state

    first, _, _ = train(before)
    second, epochs, state = train(after, f"out/checkpoint-{step}")
    seen = first + second
    assert len(seen) == samples and state.global_step == state.max_steps
    for start in range(0, samples - 22, 23):
        assert sorted(seen[start : start + 23]) == list(range(23))
    assert epochs[-1] == options.get("num_train_epochs", 1) and not any(e % 1 for e in epochs[:-1])


def test_epochs_follow_a_timeline_and_count_from_where_the_loader_stands(shard):
    data = loader(
        sp.TrainStream,
        sp.Timeline({0: sp.Dataset(shard), 12: sp.Dataset(write_ids("more.tar", 40))}),
        batch_size=4,
    )
    list(data)
    seen = watch(model := llama())
    options = arguments(num_train_epochs=2, save_strategy="steps", save_steps=8)
    Trainer(model, options, train_dataset=data).train()
    assert sorted(seen[:23]) == list(range(23)) and sorted(seen[23:]) == list(range(40))
    again = watch(model := llama())
    Trainer(model, options, train_dataset=data).train("out/checkpoint-8")
    assert again == seen[31:]


@pytest.mark.parametrize(
    ("event", "saved"), [("on_step_begin", 2), ("on_pre_optimizer_step", 2), ("on_step_end", 3)]
)
def test_a_checkpoint_from_any_callback_has_the_position_of_its_weights(shard, event, saved):
    def save(self, args, state, control, **_):
        if state.global_step == saved:
            trainer._save_checkpoint(trainer.model, None)

    saver = type("Saver", (transformers.TrainerCallback,), {event: save})
    data = loader(sp.TrainStream, shard, batch_size=2)
    (trainer := Trainer(llama(), arguments(max_steps=4), None, data, callbacks=[saver])).train()
    state = json.loads(Path(f"out/checkpoint-{saved}/trainer_state.json").read_text())
    data.load_state_dict(state["stateful_callbacks"]["ShardpipePosition"])
    assert data.step == saved


def flatten(batch):
    collate = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    return batch | collate([{"input_ids": [n] * (2 + n % 2)} for n in batch["cls"].tolist()])


def test_a_padding_free_batch_keeps_its_keys_and_its_tokens(shard):
    streams = {"batch_size": 4, "transform": reject, "batch_transform": flatten}
    train, val = (loader(kind, shard, **streams) for kind in (sp.TrainStream, sp.ValStream))
    model, given = llama(), []
    model.register_forward_pre_hook(lambda *call: given.append(call[2]), with_kwargs=True)
    (trainer := Trainer(model, arguments(max_steps=1), train_dataset=train)).train()
    added = flatten({"cls": torch.tensor([1])}).keys() - {"cls"}
    assert "cu_seq_lens_q" in added and given[0].keys() - {"num_items_in_batch"} == added
    labels = trainer.predict(val).label_ids.flatten()
    assert labels[labels >= 0].tolist() == [n for n in KEPT for _ in range(1 + n % 2)]


class Detector(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, input_ids, labels):
        return {"loss": self.weight.sum(), "logits": input_ids.float()}


@pytest.mark.parametrize("joined", [False, True])
def test_a_detector_keeps_all_its_boxes(shard, joined):
    def with_boxes(batch):
        return as_tokens(batch) | {"labels": [{"boxes": torch.ones(n, 4)} for n in batch["cls"]]}

    val = loader(sp.ValStream, shard, batch_size=4, transform=reject, batch_transform=with_boxes)
    labels = Trainer(Detector(), arguments(eval_do_concat_batches=joined)).predict(val).label_ids
    rows = labels if joined else [row for batch in labels for row in batch]
    assert [len(row["boxes"]) for row in rows] == KEPT


def test_metrics_get_the_inputs_and_losses_that_they_ask_for(shard):
    def metrics(given):
        assert given.inputs[:, 0].tolist() == given.label_ids.tolist() == KEPT
        return {"mean": given.losses.mean(), "rows": len(given.predictions)}

    val = loader(sp.ValStream, shard, batch_size=4, transform=reject, batch_transform=as_classes)
    options = arguments(include_for_metrics=["inputs", "loss"])
    got = Trainer(bert(), options, eval_dataset=val, compute_metrics=metrics).evaluate()
    assert got["eval_rows"] == len(KEPT) and got["eval_mean"] == pytest.approx(got["eval_loss"])


def test_rows_that_a_batch_transform_rejects_never_reach_the_model(shard):
    def odd_only(batch):
        return as_classes(batch) | {"valid": batch["valid"] & (batch["cls"] % 2 == 1)}

    train, val = (
        loader(kind, shard, batch_size=4, batch_transform=odd_only)
        for kind in (sp.TrainStream, sp.ValStream)
    )
    seen = watch(model := bert())
    trainer = Trainer(model, arguments(), train_dataset=train)
    for run in trainer.train, lambda: trainer.predict(val):
        with pytest.raises(sp.ShardpipeError, match="Reject the sample in transform="):
            run()
    assert all(number % 2 for number in seen)


def test_what_cannot_be_right_is_refused(shard, monkeypatch):
    packed = loader(sp.TrainStream, shard, batch_size=4, batch_transform=flatten)
    with pytest.raises(sp.ShardpipeError, match="does not take cu_seq_lens_q"):
        Trainer(Detector(), arguments(), train_dataset=packed).train()
    with pytest.raises(sp.ShardpipeError, match="auto_find_batch_size"):
        Trainer(Detector(), arguments(auto_find_batch_size=True))
    monkeypatch.setitem(sys.modules, "torch_xla", ModuleType("torch_xla"))
    with pytest.raises(sp.ShardpipeError, match="rank= and world_size="):
        Trainer(llama(), arguments(), None, loader(sp.TrainStream, shard, batch_size=4)).train()
