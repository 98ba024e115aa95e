"""Every server is on loopback, every key is a dummy, and no library asks a metadata address."""

import os
import shutil

import pytest
from support import write_shards
from support.servers import Server

import shardpipe as sp
from shardpipe.storage.remote.stores import forget_stores

CLOUDS = ("AWS_", "AZURE_", "IDENTITY_", "MSI_", "GOOGLE_", "STORAGE_EMULATOR", "HF_", "HUGGING")


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(CLOUDS) or name.lower().endswith(("_proxy", "_ca_bundle")):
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
    forget_stores()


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


@pytest.fixture
def hub(server, other, monkeypatch, tmp_path):
    """The Hub's own host; `other` is its content network."""
    server.mimic_hub(other, "hf_hush")
    (tmp_path / "token").write_text("hf_hush\n")
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_TOKEN_PATH", str(tmp_path / "token"))
    return server


@pytest.fixture
def setenv(monkeypatch):
    def set_all(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_all
