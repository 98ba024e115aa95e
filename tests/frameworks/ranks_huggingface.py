"""The Accelerate and transformers recipes on two ranks."""

import json
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from accelerate import Accelerator, DataLoaderConfiguration
from support import stock_models
from support.frameworks import (
    EPOCHS,
    STEPS,
    Script,
    crash_and_resume,
    refusal,
    remove_checkpoints,
    report,
)
from torch.utils.data import DataLoader

from shardpipe.frameworks.transformers import Trainer

Arguments = partial(
    transformers.TrainingArguments, use_cpu=True, report_to="none", disable_tqdm=True
)
# On several CPU processes, older Trainers load their optimizer to "cpu:0", which torch refuses.
torch.serialization.register_package(
    100, lambda storage: None, lambda storage, device: storage if device == "cpu:0" else None
)


class Model(torch.nn.Module):
    """Its validation loss, and its prediction, is the sample's number."""

    def __init__(self, script):
        super().__init__()
        self.linear, self.script = script.names["model"], script

    def forward(self, pixel_values, labels, image, valid, __key__):
        assert torch.equal(pixel_values, image / 255)
        batch = {"image": image, "valid": valid, "cls": labels, "__key__": __key__}
        losses = self.script.losses(self.linear, batch)
        return {"loss": losses.mean(), "logits": losses[:, None]}


def with_accelerate(save_every, crash_after):
    return Script(save_every, crash_after).run("Accelerate")


def with_trainer(save_every, crash_after, **options):
    script = Script(save_every, crash_after)
    script.names["model"] = Model(script)
    with patch("transformers.TrainingArguments", lambda *a, **k: Arguments(*a, **k | options)):
        seen = script.run("transformers")
    history = script.names["trainer"].state.log_history
    return seen | {"eval_loss": [line["eval_loss"] for line in history if "eval_loss" in line]}


def evaluations():
    """The transformers recipe's own trainer, asked for more after one step."""
    script = Script()
    script.names["model"] = Model(script)
    with patch("transformers.TrainingArguments", partial(Arguments, max_steps=1)):
        script.run("transformers")
    remove_checkpoints()
    trainer, val = script.names["trainer"], script.names["val"]
    trainer.compute_metrics = lambda p: {"rows": len(p.label_ids), "top": p.predictions.max()}
    prediction = trainer.predict(val)
    trainer.eval_dataset = {"named": val}
    return {
        "metrics": trainer.evaluate(),
        "predictions": prediction.predictions[:, 0].tolist(),
        "labels": prediction.label_ids.tolist(),
    }


def without_position(**options):
    with_trainer(2, 3)
    path = Path("out/checkpoint-2/trainer_state.json")
    if torch.distributed.get_rank() == 0:
        path.write_text(json.dumps(json.loads(path.read_text()) | {"stateful_callbacks": {}}))
    torch.distributed.barrier()
    try:
        return with_trainer(1000, 1, **options)["train"]
    finally:
        remove_checkpoints()


def prepared(dispatch, **options):
    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch))
    return next(iter(accelerator.prepare(DataLoader(Script().names["train"].stream, **options))))


def refusals():
    script, spawn = Script(), {"num_workers": 1, "multiprocessing_context": "spawn"}
    model, train, val = Model(script), script.names["train"], script.names["val"]
    stock = Arguments("out", max_steps=1)
    actions = {
        "dispatched": lambda: prepared(None, batch_size=None),
        "dispatched, spawned": lambda: prepared(None, batch_size=None, **spawn),
        "split": lambda: prepared(False),
        "split, forked": lambda: prepared(False, num_workers=1, multiprocessing_context="fork"),
        "stock Trainer": lambda: transformers.Trainer(model, stock, None, train.stream).train(),
        "stream": lambda: Trainer(model, stock, train_dataset=train.stream),
        "swapped": lambda: Trainer(model, stock, eval_dataset=train).evaluate(),
        "no arguments": lambda: Trainer(script.names["model"], stock, None, train).train(),
        "batch metrics": lambda: Trainer(model, Arguments("out", batch_eval_metrics=True)),
        "no position": without_position,
    }
    found = {name: refusal(action) for name, action in actions.items()}
    val.stream.batch_transform = lambda batch: {"labels": batch["cls"]}
    return found | {"no valid": refusal(Trainer(model, stock, eval_dataset=val).evaluate)}


def with_stock_models():
    """Each rank has whole batches with no valid row."""
    results = {}
    for name, make in stock_models.MODELS.items():
        results[name] = stock_models.train_and_evaluate(make(), "ids.tar", batch_size=2)
    return results


def on_one_replica():
    """Both ranks hold one model, as far as the Trainer says."""
    with patch.object(Trainer, "get_tp_size", lambda _: 2):
        model = stock_models.llama()
        return stock_models.train_and_evaluate(model, "ids.tar", batch_size=4)


BY_STEPS = {"max_steps": STEPS * EPOCHS, "restore_callback_states_from_checkpoint": True}
# By name: the life, the batch after which the last checkpoint is saved, and that of the crash.
SCENARIOS = {
    "Accelerate, mid-epoch": (with_accelerate, STEPS + 2, STEPS + 4),
    "Accelerate, epoch's end": (with_accelerate, STEPS, STEPS + 2),
    "Trainer, mid-epoch": (with_trainer, STEPS + 2, STEPS + 4),
    "Trainer, epoch's end": (partial(with_trainer, save_strategy="epoch"), STEPS, STEPS + 2),
    "Trainer, max_steps": (partial(with_trainer, **BY_STEPS), STEPS + 2, STEPS + 4),
    "Trainer, accumulation": (
        partial(with_trainer, gradient_accumulation_steps=2, save_steps=6),
        STEPS + 4,
        STEPS + 5,
    ),
}

if __name__ == "__main__":
    results = {name: crash_and_resume(*scenario) for name, scenario in SCENARIOS.items()}
    results["evaluations"] = evaluations()
    results["ignore_data_skip"] = without_position(ignore_data_skip=True)
    results["stock models"], results["one replica"] = with_stock_models(), on_one_replica()
    report(results | {"refusals": refusals()})
