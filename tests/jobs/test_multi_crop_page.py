"""docs/jobs/multi-crop.md, with a tiny student and teacher."""

import copy

import pytest

pytest.importorskip("torchvision")

import torch
from support import write_shards
from support.jobs import run_page

import shardpipe as sp

PAGE = "docs/jobs/multi-crop.md"


def run(epochs):
    sp.build_manifest(write_shards(".", 20, 2), "train.json")
    layers = torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten(), torch.nn.Linear(12, 5)
    student = torch.nn.Sequential(*layers)
    networks = {name: copy.deepcopy(student) for name in ("teacher", "untrained")}
    optimizer = torch.optim.SGD(student.parameters(), 0.1)
    return run_page(PAGE, student=student, optimizer=optimizer, epochs=epochs, **networks)


def test_a_step_has_ten_different_views_and_the_loss_over_their_pairs():
    names = run(epochs=1)
    batch, network = names["batch"], names["untrained"]
    assert batch["global"].shape == (32, 2, 3, 224, 224)
    assert batch["local"].shape == (32, 8, 3, 96, 96)
    assert all(len(views.unique(dim=0)) == 8 for views in batch["local"][:4])

    views = [*batch["global"].unbind(1), *batch["local"].unbind(1)]
    outputs = [network(names["normalize"](view / 255)) for view in views]
    pairs = [
        torch.nn.functional.cross_entropy(
            outputs[s][batch["valid"]] / 0.1,
            (outputs[t][batch["valid"]] / 0.04).softmax(dim=1).detach(),
        )
        for t in range(2)
        for s in range(10)
        if s != t
    ]
    (torch.stack(pairs).mean() * 20 / 32).backward()
    before, step = network[2].weight, -0.1 * network[2].weight.grad
    assert step.abs().max() > 0.01
    assert names["student"][2].weight.allclose(before + step, atol=1e-5)
    assert names["teacher"][2].weight.allclose(before + 0.004 * step, atol=1e-6)


def test_equal_views_are_distorted_apart():
    distort = run(epochs=0)["distort"]
    torch.manual_seed(0)
    view = torch.randint(256, (3, 16, 16), dtype=torch.uint8)
    sample = distort({"global": view.repeat(2, 1, 1, 1), "local": view.repeat(8, 1, 1, 1)})
    assert len(sample["global"].unique(dim=0)) == 2 and len(sample["local"].unique(dim=0)) > 5
