"""`Remote(urls=...)` signs tars and lists that are a stream's source, for indexing too."""

import json

import pytest
from support import valid_keys

import shardpipe as sp

NAMES = [f"train-00{number}.tar" for number in range(3)]


def count(source, urls):
    stream = sp.ValStream(source, batch_size=40, fields={"t": "txt"}, remote=sp.Remote(urls=urls))
    return len(set(valid_keys(stream)))


@pytest.fixture(autouse=True)
def _locked(server, monkeypatch):
    server.allows = lambda seen: seen.query == "sig=ok"
    monkeypatch.setattr("shardpipe.manifest.indexing.cached.usable_cores", lambda: 2)


def test_tars_and_their_lists(server):
    (server.folder / "list.txt").write_text("\n".join([NAMES[0], f"{server.url}/{NAMES[1]}"]))
    splits = {"train": {"filenames": NAMES[:2]}, "val": {"filenames": NAMES[2:]}}
    (server.folder / "_info.json").write_text(json.dumps({"splits": splits}))
    for name, samples in {
        "train-{000..002}.tar": 120,
        "list.txt": 80,
        "_info.json#val": 40,
    }.items():
        assert count(f"{server.url}/{name}", lambda url: f"{url}?sig=ok") == samples
    assert count(f"{server.url}/_info.json?sig=ok#train", None) == 80


def test_a_list_of_signed_urls(server):
    assert count(f"{server.url}/{NAMES[0]}", [f"{server.url}/{NAMES[0]}?sig=ok"]) == 40


def test_a_signer_that_fails_for_a_scanner_process(server):
    def sign(url):
        if url in seen:  # the first call is for the look-up of its version
            raise KeyError("no session")
        seen.add(url)
        return f"{url}?sig=ok"

    seen = set()
    with pytest.raises(sp.ShardpipeError, match="failed to sign") as caught:
        count(f"{server.url}/train-{{000..002}}.tar", sign)
    assert isinstance(caught.value.__cause__, KeyError)
