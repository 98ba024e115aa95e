"""The README, the first pages and the reference agree with the code, and their examples run."""

import ast
import json
import re
import shlex
from collections import Counter
from pathlib import Path

import pytest
import torch
from support import ROOT, examples, sample, write_shards
from support.commands import printed, write_folder

import shardpipe as sp
from shardpipe.cli import COMMANDS

SOURCES = sorted(ROOT.glob("shardpipe/**/*.py"))


def read(page):
    return (ROOT / page).read_text()


def run_commands(script):
    for line in script.replace("\\\n", "").splitlines():
        program, *words = shlex.split(line)
        assert program == "shardpipe"
        printed(*words)


class Model(torch.nn.Module):
    """Gives every row a loss of its weight, so that a gradient is the share of rows that count."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.shapes = []

    def forward(self, images, captions):
        assert images.dtype == torch.uint8 and all(isinstance(text, str) for text in captions)
        if torch.is_grad_enabled():
            self.shapes.append(tuple(images.shape[:2]))
        return self.weight.expand(len(captions))


def run_page(page):
    """Run a page's commands and then its code, with the names that it leaves to the reader."""
    model, saved = Model(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    names = {"model": model, "optimizer": optimizer, "save": saved.append, "saved": saved}
    for script in examples(page, "sh"):
        run_commands(script)
    for code in examples(page):
        exec(code, names)
    return names


@pytest.fixture
def data(tmp_path, monkeypatch):
    """40 training samples, which are one batch of 32 and one with 24 padding rows."""
    monkeypatch.chdir(tmp_path)
    write_shards("data", 40, 4)
    write_shards("data", 10, 2, "val")
    write_folder(Path("photos"), {k: v for number in range(40) for k, v in sample(number).items()})


@pytest.mark.parametrize(
    "page, epochs", [("README.md", 3), ("docs/index.md", 1), ("docs/start/quickstart.md", 3)]
)
def test_the_first_loops_count_each_sample_once_and_no_padding_row(page, epochs, data):
    names = run_page(page)
    assert names["model"].shapes == [(32, 3)] * 2 * epochs
    assert names["model"].weight.item() == -epochs * 40 / 32
    if page == "README.md":
        assert [state["epoch"] for state in names["saved"]] == [1, 2, 3]
    if "quickstart" in page:
        assert names["means"].compute() == {"loss": -epochs * 40 / 32}
        assert Path("report.html").exists() and len(sp.Dataset("shards/val.json")) == 4


def test_the_examples_of_the_input_page_run(data):
    assert run_page("docs/reference/input.md")["loader"].stats()["samples"] == 40


def test_the_examples_of_the_pack_and_commands_pages_run(data):
    assert run_page("docs/reference/pack.md")["fitted"]["image"].shape[:2] == (4, 3)
    run_page("docs/reference/commands.md")


def test_the_state_shown_has_the_keys_of_a_real_one(manifest):
    (shown,) = examples("docs/reference/formats.md", "json")
    assert list(json.loads(shown)) == list(sp.TrainStream(manifest, batch_size=1).state_dict())


def test_the_reference_has_every_public_name_once():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    entries = Counter(re.findall(r"^## (\w+)\n\n::: shardpipe\.(?:\w+\.)*\1$", pages, re.M))
    adapters = [
        name
        for file in ROOT.glob("shardpipe/frameworks/*.py")
        for names in re.findall(r"^__all__ = (.*)", file.read_text(), re.M)
        for name in ast.literal_eval(names)
    ]
    assert entries == Counter([*sp.__all__, *adapters, "Report"])


def test_the_reference_has_every_command():
    page = read("docs/reference/commands.md")
    described = re.findall(r"^## (\w+)\n\n`shardpipe \1 --help` lists the flags\.$", page, re.M)
    assert sorted(described) == sorted(COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_an_example_in_its_help(name):
    assert f"\n  shardpipe {name} " in printed(name, "--help")


def test_the_reference_has_every_variable_of_ours_and_no_other():
    def variables(*files):
        return {name for file in files for name in re.findall(r"SHARDPIPE_\w+", read(file))}

    used = variables(*SOURCES, "tests/support/__init__.py")
    assert variables("docs/reference/environment.md") == used


def test_the_installation_page_has_every_extra():
    section = read("pyproject.toml").split("[project.optional-dependencies]")[1].split("\n[")[0]
    extras = set(re.findall(r"^(\w+) = \[", section, re.M))
    assert extras == set(re.findall(r"^\| `(\w+)` \|", read("docs/start/installation.md"), re.M))


def test_every_message_in_troubleshooting_is_in_the_source():
    """The parser joins a message's adjacent literals. A page's `...` stands for a value."""
    nodes = [node for file in SOURCES for node in ast.walk(ast.parse(file.read_text()))]
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    literals = (node for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
    texts = "\n".join(str(node.value) for node in literals)
    cells = re.findall(r'^\| (".*?") \|', read("docs/start/troubleshooting.md"), re.M)
    quotes = [quote for cell in cells for quote in re.findall('"(.*?)"', cell)]
    assert quotes
    assert not [part for quote in quotes for part in quote.split(" ... ") if part not in texts]


def test_links_lead_somewhere_in_a_clone():
    """`mkdocs build --strict` checks them in the site."""

    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}

    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, name, anchor))
    assert not broken


def test_the_files_that_the_contributing_page_names_exist():
    paths = re.findall(r"`((?:[\w.-]+/)+[\w.-]*)`", read("CONTRIBUTING.md"))
    assert paths and not [path for path in paths if not (ROOT / path).exists()]
    for name, path in re.findall(r"`([A-Z_]+)` in `(\S+\.py)`", read("CONTRIBUTING.md")):
        assert re.search(rf"^{name} = ", read(path), re.M), (name, path)
