"""docs/jobs/actions.md, with a tiny untrained model."""

from collections import Counter
from types import SimpleNamespace

import pytest

pytest.importorskip("torchvision")

import numpy as np
import torch
import transformers
from support import examples, write_tar
from support.clips import numbered_clip, numbers_in
from support.jobs import run_page
from support.reading import npy

import shardpipe as sp

PAGE = "docs/jobs/actions.md"
pytestmark = pytest.mark.filterwarnings("ignore::shardpipe.ShardpipeWarning")  # of so few samples


def test_a_model_trains_on_even_frames_and_is_tested_on_several_clips():
    members = {}
    for label, frames in enumerate([96, 72, 12]):
        members |= {f"v{label}.mp4": numbered_clip(frames), f"v{label}.cls": b"%d" % label}
    for split in "train", "val":
        sp.build_manifest(write_tar(f"{split}.tar", members), f"{split}.json")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.VideoMAEConfig(image_size=32, num_attention_heads=1, **sizes)
    transformers.VideoMAEModel(config).save_pretrained("tiny")
    names = run_page(PAGE, without=[3], name="tiny", classes=3)
    assert names["losses"].isfinite().all() and names["batch"]["valid"].sum() == 5

    (batch,) = names["val"]
    assert Counter(key[:2] for key in batch["__key__"]) == {"v0": 3, "v1": 2, "v2": 1}
    for key, video in zip(batch["__key__"], batch["video"], strict=True):
        first, count = 24 * int(key[3:]), 12 if key == "v2@0" else 48
        assert numbers_in(video) == np.linspace(first, first + count - 1, 16).round().tolist()

    # Two of the first video's three clips are right, and the second is wrong on the whole.
    votes = torch.tensor([[9, 0, 0], [0, 9, 0], [9, 0, 0], [9, 0, 0], [0, 1, 0], [0, 0, 9.0]])
    names["model"].forward = lambda _: SimpleNamespace(logits=votes)
    assert names["accuracy"](names["model"]) == 2 / 3
    names["val"].close()


def test_each_step_of_an_episode_comes_once_with_its_actions():
    cameras = {"front": numbered_clip(17, (96, 128), 10), "wrist": numbered_clip(17, (64, 64), 10)}
    members = {f"e.{name}.mp4": clip for name, clip in cameras.items()}
    members["e.actions.npy"] = npy(np.arange(17.0)[:, None].repeat(7, axis=1))
    sp.build_manifest(write_tar("episodes.tar", members), "episodes.json")
    exec(examples(PAGE)[3], names := {"sp": sp, "torch": torch})
    batch = next(iter(names["steps"]))
    seen = list(map(numbers_in, batch["video"]))
    assert sorted(seen) == [[step, step + 1] for step in range(16)] and batch["valid"].all()
    assert list(map(numbers_in, batch["wrist"])) == seen
    expected = [[min(last + ahead, 16) for ahead in range(8)] for _, last in seen]
    assert batch["actions"][..., 0].tolist() == expected
