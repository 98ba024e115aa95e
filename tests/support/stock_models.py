"""Tiny stock models of transformers, which take no `valid`, and data whose rows are numbers."""

import torch
import transformers

import shardpipe as sp
from shardpipe.frameworks.transformers import Trainer
from support import write_tar

SAMPLES = 23
KEPT = [number for number in range(SAMPLES) if number > 3 and number % 3]


def write_ids(path, count=SAMPLES):
    return write_tar(path, {f"{number:02}.cls": b"%d" % number for number in range(count)})


def reject(sample):
    return sample | {"valid": sample["cls"] in KEPT}


def arguments(**options):
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    plain = {"optim": "sgd", "learning_rate": 0.1, "num_train_epochs": 1}
    return transformers.TrainingArguments("out", **quiet | plain | options)


def as_tokens(batch):
    ids = batch["cls"][:, None].repeat(1, 3)
    return {"input_ids": ids, "labels": ids.index_fill(1, torch.tensor(0), -100)}


def as_classes(batch):
    return as_tokens(batch) | {"labels": batch["cls"]}


def llama():
    """Its loss is divided by the tokens of the whole step."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(num_attention_heads=2, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config)


def bert():
    """Its loss is the mean of its own batch."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(num_attention_heads=2, num_labels=64, **sizes, **dropout)
    model = transformers.BertForSequenceClassification(config)
    model.accepts_loss_kwargs = False
    return model


MODELS = {"llama": llama, "bert": bert}


def watch(model):
    """A list that gains the number of each row that the model is given."""
    seen = []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: seen.extend(inputs[0][:, 0].tolist())
    )
    return seen


def loader(kind, shard, **options):
    return sp.Loader(kind(shard, **{"batch_transform": as_tokens} | options), num_workers=0)


def train_and_evaluate(model, shard, batch_size, **options):
    inputs = as_tokens if model.config.model_type == "llama" else as_classes
    streams = {"batch_size": batch_size, "transform": reject, "batch_transform": inputs}
    train, val = (loader(kind, shard, **streams) for kind in (sp.TrainStream, sp.ValStream))
    seen, trainer = watch(model), Trainer(model, arguments(**options), train_dataset=train)
    trainer.train()
    trained, prediction = list(seen), trainer.predict(val)
    return {
        "seen": trained,
        "weights": torch.cat([p.detach().flatten() for p in model.parameters()])[::7].tolist(),
        "loss": prediction.metrics["test_loss"],
        "numbers": sorted(prediction.label_ids.reshape(len(KEPT), -1)[:, -1].tolist()),
    }
