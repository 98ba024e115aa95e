"""Both loaders of the latents benchmark give the same rows. Nothing here is timed."""

import sys

import pytest
from support import ROOT
from support.reading import flip

sys.path.insert(0, str(ROOT))

from tools.benchmark.cases import latents
from tools.benchmark.launch import Failure


@pytest.mark.filterwarnings("ignore:.*pictures")
@pytest.mark.parametrize("kind", latents.KINDS)
def test_the_loaders_agree(tmp_path, kind):
    latents.write(folder := tmp_path / kind, kind, 16)
    latents.check(folder, kind, 4)
    if kind == "precomputed":  # of which webdataset has its own copy
        flip(folder / "0.tar", b"lighthouse")
        with pytest.raises(Failure, match='differ in "txt"'):
            latents.check(folder, kind, 4)
