"""docs/jobs/imagenet.md, against torchvision's own folder dataset and transforms."""

import pytest

pytest.importorskip("torchvision")

import torch
from support import SIZES, examples, picture
from support.commands import write_folder
from support.jobs import on_ranks, run_commands, run_page
from torchvision import transforms
from torchvision.datasets import ImageFolder

PAGE = "docs/jobs/imagenet.md"
TRAIN, VAL = 150, 23


class Classifier(torch.nn.Module):
    """Tells seven classes apart by fixed weights, and keeps the gradients of its logits."""

    def __init__(self):
        super().__init__()
        self.weight = torch.randn(12, 7, generator=torch.Generator().manual_seed(1))
        self.bias = torch.nn.Parameter(torch.zeros(1000))
        self.gradients = []

    def forward(self, images):
        features = torch.nn.functional.adaptive_avg_pool2d(images, 2).flatten(1)
        logits = torch.nn.functional.pad(features @ self.weight, (0, 993), value=-20) + self.bias
        if self.training:
            logits.register_hook(self.gradients.append)
        return logits


@pytest.fixture(autouse=True)
def _packed():
    for split, count in ("train", TRAIN), ("val", VAL):
        files = {
            f"n{n % 7}/{n}.JPEG": picture(*(6 * side for side in SIZES[n % 5]), seed=n)
            for n in range(count)
        }
        write_folder(f"imagenet/{split}", files)
    run_commands(*examples(PAGE, "sh"))


def run(epochs):
    model = Classifier()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return run_page(PAGE, model=model, optimizer=optimizer, epochs=epochs)


def accuracy():
    names = run(epochs=0)
    return names["accuracy"](names["model"])


def test_each_picture_is_trained_on_once_with_a_mixed_target():
    names = run(epochs=1)
    gradients = torch.cat(names["model"].gradients)
    assert len(gradients) == 256 and gradients.any(dim=1).sum() == TRAIN
    assert gradients[128:].any(dim=1).equal(names["batch"]["valid"])

    targets, labels = names["targets"], names["batch"]["cls"]
    shares = targets.gather(1, torch.stack([labels, labels.roll(1)], dim=1))
    assert shares[labels != labels.roll(1)].sum(dim=1).allclose(torch.tensor(1.0))


def test_rand_augment_changes_pictures_and_repeats_after_a_resume():
    loader = run(epochs=0)["train"]
    start = loader.state_dict()

    def first_pictures():
        loader.load_state_dict(start)
        return next(iter(loader))["image"]

    augmented = first_pictures()
    assert augmented.equal(first_pictures())
    loader.stream.transform = None
    assert (augmented != first_pictures()).flatten(1).any(dim=1).sum() > 100


def test_accuracy_is_that_of_torchvision_on_any_world_size():
    transform = transforms.Compose(
        [
            transforms.Resize(256, transforms.InterpolationMode.BICUBIC),
            transforms.CenterCrop(224),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    images, labels = torch.utils.data.default_collate(list(ImageFolder("imagenet/val", transform)))
    hits = Classifier()(images).topk(5).indices == labels[:, None]
    expected = {"top1": hits[:, 0].sum().item() / VAL, "top5": hits.sum().item() / VAL}
    assert 0 < expected["top1"] < expected["top5"] < 1
    assert [accuracy(), *on_ranks(3, accuracy)] == [expected] * 4
