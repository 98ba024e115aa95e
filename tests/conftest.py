import compileall
import gc
import multiprocessing
import os
import sys

import pytest
from support import ROOT, write_shards

import shardpipe as sp

LAUNCHERS = "SLURM_", "OMPI_", "MV2_", "PMI_", "MPI_LOCAL", "MASTER_"


def pytest_sessionstart():
    """Under PYTHONDONTWRITEBYTECODE, each of hundreds of child processes would compile us anew."""
    for package in "shardpipe", "tools":
        compileall.compile_dir(ROOT / package, quiet=2)


def pytest_configure():
    """Tests that name no start method expect a fork, which Python 3.14 no longer defaults to."""
    if sys.platform == "linux":
        multiprocessing.set_start_method("fork", force=True)


def pytest_collection_finish():
    """Or every full collection would walk all that the test modules have imported."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    """No test sees the user's cache, or the launcher that the tests were started under."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDPIPE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)  # for sitecustomize
        for name in list(os.environ):
            if name.startswith(LAUNCHERS) or name.endswith(("RANK", "WORLD_SIZE")):
                patch.delenv(name)
        yield


@pytest.fixture(scope="session")
def manifest(tmp_path_factory, _isolated):
    """101 small captioned and labelled JPEGs of five aspect ratios, in three shards. Read only."""
    folder = tmp_path_factory.mktemp("dataset")
    return sp.build_manifest(write_shards(folder, 101, 3), folder / "train.json")
