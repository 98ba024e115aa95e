"""Every server is on loopback, every key is a dummy, and no library asks a metadata address."""

import os
import shutil

import pytest
from servers import Server
from support import write_shards

import shardpipe as sp


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    for name in list(os.environ):
        cloud = name.startswith(("AWS_", "AZURE_", "GOOGLE_", "STORAGE_EMULATOR", "HF_", "HUGGING"))
        if cloud or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    nowhere = str(tmp_path / "nowhere")
    for name, value in {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": nowhere,
        "AWS_SHARED_CREDENTIALS_FILE": nowhere,
        "NO_GCE_CHECK": "true",
        "HF_HOME": nowhere,
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_XET": "1",
        "NETRC": nowhere,
        "SHARDPIPE_CACHE": str(tmp_path / "user-cache"),
        "SHARDPIPE_PATIENCE": "20",
    }.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def originals(tmp_path_factory, _isolated):
    """120 samples in train-000.tar to train-002.tar, and their manifest. Read only."""
    folder = tmp_path_factory.mktemp("originals")
    return sp.build_manifest(write_shards(folder, 120, 3), folder / "train.json")


@pytest.fixture
def server(originals, tmp_path):
    """Serves a copy of the originals."""
    with Server(shutil.copytree(originals.parent, tmp_path / "served")) as running:
        yield running


@pytest.fixture
def other(server):
    """Another origin with the same files."""
    with Server(server.folder) as running:
        yield running
