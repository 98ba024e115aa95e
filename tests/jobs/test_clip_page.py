"""docs/jobs/clip.md, with a tiny untrained model, against open_clip's own loss and transform."""

import io
import json
from pathlib import Path

import pytest

pytest.importorskip("open_clip")

import open_clip
import torch
from PIL import Image
from support import SIZES, picture, write_shards
from support.jobs import on_ranks, run_page

import shardpipe as sp

PAGE = "docs/jobs/clip.md"
TRAIN, VAL, NO_CAPTION = 300, 21, 7
TINY = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 32, "patch_size": 8, "layers": 1, "width": 32, "head_width": 16},
    "text_cfg": {"context_length": 8, "vocab_size": 49408, "layers": 1, "width": 16, "heads": 1},
}


def photo(number):
    return picture(*SIZES[number % len(SIZES)], seed=number)


def captioned(number, prefix):
    document = {} if (prefix, number) == ("t", NO_CAPTION) else {"caption": f"photo {number}"}
    key = f"{prefix}{number}"
    return {f"{key}.jpg": photo(number), f"{key}.json": json.dumps(document).encode()}


def train_and_validate():
    open_clip.add_model_config("tiny.json")
    torch.manual_seed(0)
    names = run_page(PAGE, name="tiny")
    model, batch, loss = names["model"], names["batch"], names["contrastive_loss"]
    with torch.no_grad():
        features, valid = model(*names["inputs"](batch)), batch["valid"]
        result = {
            "batch": batch,
            "features": features,
            "loss": loss(*features, valid),
            "no fillers": (loss(*features, torch.ones_like(valid)), names["clip"](*features)),
            "skipped": names["train"].stats()["skipped"],
            "weights": model.state_dict(),
            "inputs": [(b["__key__"], *names["inputs"](b)) for b in names["val"]],
            "recall": names["recall_at_1"](model),
        }

        def perfect(_, tokens):
            own = torch.nn.functional.normalize(model.encode_text(tokens))
            return own, own, None

        model.forward = perfect
        return result | {"perfect recall": names["recall_at_1"](model)}


def test_two_ranks_train_and_validate_as_open_clip_would_without_the_fillers():
    Path("tiny.json").write_text(json.dumps(TINY))
    for split, count in ("train", TRAIN), ("val", VAL):
        sp.build_manifest(write_shards(".", count, 2, split, split[0], captioned), f"{split}.json")
    ranks = on_ranks(2, train_and_validate)
    open_clip.add_model_config("tiny.json")
    model, _, transform = open_clip.create_model_and_transforms("tiny")
    model.load_state_dict(ranks[0]["weights"])
    tokenizer = open_clip.get_tokenizer("tiny")

    # The last step, whose fillers differ from each other and from its valid rows.
    valid = torch.cat([rank["batch"]["valid"] for rank in ranks])
    assert 0 < valid.sum() <= TRAIN % 128 and sum(rank["skipped"] for rank in ranks) == 1
    assert len({key for rank in ranks for key in rank["batch"]["__key__"]}) == 128
    images, texts = (torch.cat([rank["features"][n] for rank in ranks])[valid] for n in range(2))
    expected = open_clip.ClipLoss()(images, texts, ranks[0]["features"][2]) * valid.sum() / 128
    assert (ranks[0]["loss"] + ranks[1]["loss"]) / 2 == pytest.approx(expected.item(), rel=1e-5)
    assert all(torch.allclose(*rank["no fillers"]) for rank in ranks)

    rows = {
        int(key[1:]): row
        for rank in ranks
        for batch in rank["inputs"]
        for key, *row in zip(*batch, strict=True)
    }
    pixels, tokens = torch.utils.data.default_collate([rows[n] for n in range(VAL)])
    theirs = torch.stack([transform(Image.open(io.BytesIO(photo(n)))) for n in range(VAL)])
    assert (pixels - theirs).abs().mean() < 0.01
    assert tokens.equal(tokenizer([f"photo {n}" for n in range(VAL)]))
    images, texts, _ = model.eval()(pixels, tokens)
    hits = (images @ texts.T).argmax(dim=1) == torch.arange(VAL)
    assert [rank["recall"] for rank in ranks] == [hits.sum().item() / VAL] * 2
    assert [rank["perfect recall"] for rank in ranks] == [1, 1]
