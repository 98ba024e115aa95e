"""Qwen2-VL's weights are saved under their names on the Hub, which are not the model's."""

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.stock_models import arguments, loader, write_ids

import shardpipe as sp
from shardpipe.frameworks.transformers import Trainer


def qwen(seed):
    text = {"vocab_size": 64, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    text |= {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
    vision = {"depth": 1, "embed_dim": 8, "hidden_size": 8, "num_heads": 1, "patch_size": 2}
    torch.manual_seed(seed)
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision)
    return transformers.Qwen2VLForConditionalGeneration(config)


def train(model, checkpoint=None, **options):
    data = loader(sp.TrainStream, "ids.tar", batch_size=2)
    val = loader(sp.ValStream, "ids.tar", batch_size=4)
    given = arguments(save_strategy="steps", save_steps=1, **options)
    Trainer(model, given, train_dataset=data, eval_dataset=val).train(checkpoint)
    return model.state_dict()


@pytest.fixture(autouse=True)
def _with_ids(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_ids("ids.tar", 4)


def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one():
    unbroken = train(qwen(0))
    assert set(load_file("out/checkpoint-1/model.safetensors")) != set(unbroken)
    torch.testing.assert_close(train(qwen(1), "out/checkpoint-1"), unbroken, atol=0, rtol=0)


def test_the_best_model_is_loaded_at_the_end():
    highest_loss = {"metric_for_best_model": "loss", "greater_is_better": True}
    evaluated = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    best = train(model := qwen(0), **highest_loss, **evaluated)
    first = type(model).from_pretrained("out/checkpoint-1")
    torch.testing.assert_close(best, first.state_dict(), atol=0, rtol=0)
