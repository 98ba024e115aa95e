"""docs/guides/precompute.md and docs/jobs/latents.md, with tiny models of random weights."""

import copy
import json
from itertools import islice

import numpy as np
import pytest
import safetensors.numpy
import torch
from support import examples, sample, write_shards, write_tar

import shardpipe as sp

GUIDE, JOB = "docs/guides/precompute.md", "docs/jobs/latents.md"


def downloaded(number, prefix):
    """As img2dataset writes it. Some sizes are null."""
    sizes = {"original_height": 1000 + number, "original_width": 2000 if number % 3 else None}
    return sample(number) | {
        f"{number:05}.txt": b"a " * number + b"cat",
        f"{number:05}.json": json.dumps(sizes).encode(),
    }


@pytest.fixture(autouse=True)
def _dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    sp.build_manifest(write_shards(".", 6, 2, make=downloaded), "train.json")
    torch.manual_seed(0)


def test_a_dataset_is_embedded_and_filtered_by_its_score():
    layers = torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten(), torch.nn.Linear(12, 5)
    names = {"model": torch.nn.Sequential(*layers), "head": torch.nn.Linear(5, 1), "device": "cpu"}
    exec(*examples(GUIDE), names)
    (batch,) = names["squares"]
    direct = names["embed"](batch)
    assert names["vectors"].equal(direct["embedding"]) and names["keys"] == batch["__key__"]
    assert names["better"].keys() == sorted(f"{n:05}" for n in direct["score"].topk(3).indices)


def tiny_sdxl():
    import diffusers
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({"[pad]": 0, "a": 1, "cat": 2}, "[pad]")
    (
        tokenizer := tokenizers.Tokenizer(words)
    ).pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "projection_dim": 8, "vocab_size": 3}
    ends = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    text = transformers.CLIPTextConfig(num_hidden_layers=2, num_attention_heads=2, **sizes, **ends)
    narrow = {"layers_per_block": 1, "norm_num_groups": 4, "block_out_channels": (8, 8)}
    unet = diffusers.UNet2DConditionModel(
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=8,
        attention_head_dim=2,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=6 * 4 + 8,
        **narrow,
    )
    return {
        "vae": diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 2,
            up_block_types=["UpDecoderBlock2D"] * 2,
            **narrow,
        ),
        "tokenizer": transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer,
            pad_token="[pad]",
            model_max_length=77,
            model_input_names=["input_ids", "attention_mask"],
        ),
        "text_encoder": transformers.CLIPTextModelWithProjection(text),
        "unet": unet,
        "scheduler": diffusers.DDPMScheduler(),
        "optimizer": torch.optim.SGD(unet.parameters(), 0.1),
    }


@pytest.mark.filterwarnings("ignore:.*mostly fillers")
def test_latents_and_padded_text_reach_an_sdxl_step():
    names = tiny_sdxl() | {"device": "cpu", "epochs": 1}
    untrained, steps = copy.deepcopy(names["unet"]), []
    names["unet"].register_forward_pre_hook(
        lambda _, inputs, given: steps.append((names["batch"], given)), with_kwargs=True
    )
    for code in examples(JOB)[:2]:
        exec(code.replace("buckets=1024", 'buckets=["16x16", "24x16"]'), names)
    names["train"].close()

    seen = set()
    for batch, given in steps:
        assert batch["latent"].dtype == batch["text"].dtype == torch.bfloat16
        for row, number in enumerate(map(int, batch["__key__"])):
            sizes = given["added_cond_kwargs"]["time_ids"][row].tolist()
            stored_size = list(sp.Dataset("train.json")[number]["image"].shape[1:])
            assert sizes[:2] == ([1000 + number, 2000] if number % 3 else stored_size)
            assert sizes[4:] == [2 * side for side in batch["latent"].shape[2:]]
            assert given["encoder_attention_mask"][row].sum() == number + 1
            assert not given["encoder_hidden_states"][row, number + 1 :].any()
            seen.add(number)
    assert seen == set(range(6)) and names["losses"].isfinite().all()
    assert not names["unet"].add_embedding.linear_1.weight.equal(
        untrained.add_embedding.linear_1.weight
    )


def test_latents_by_shape():
    shapes = [(4, 8, 6), (4, 6, 8)] * 2
    members = {}
    for key, shape in enumerate(shapes):
        members[f"{key}.safetensors"] = safetensors.numpy.save({"latent": np.ones(shape)})
        members[f"{key}.txt"] = b"a caption"
    sp.build_manifest(write_tar("latents.tar", members), "latents.json")
    exec("".join(examples(JOB)[2:]), names := {"sp": sp})
    batches = names["batch"], next(iter(names["latents"]))
    assert {batch["latent"].shape[1:] for batch in batches} == set(shapes)
    for batch in islice(names["both"], 2):
        assert len(batch["latent"]) == 4096 // batch["latent"][0, 0].numel()
