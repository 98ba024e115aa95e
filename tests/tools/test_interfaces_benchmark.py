"""The benchmark of the interfaces notices a sample that differs from the plain code's."""

import sys
from itertools import islice

import pytest
from support import ROOT, picture

import shardpipe as sp

sys.path.insert(0, str(ROOT))

from tools.benchmark import plain
from tools.benchmark.cases.interfaces import _check, _take_row
from tools.benchmark.data import write_tar
from tools.benchmark.launch import Failure
from tools.benchmark.workloads import WORKLOADS


@pytest.mark.parametrize(("name", "side"), [("masks-boxes", 512), ("tokens", None)])
def test_a_row_matches_its_own_sample_alone(name, side, tmp_path):
    for seed in range(2):
        (tmp_path / f"{seed}.jpg").write_bytes(picture(600, 520, seed, quality=95))
    samples = dict(zip("ab", islice(WORKLOADS[name].samples(tmp_path), 2), strict=True))
    write_tar(tmp_path / "a.tar", samples.items())
    row = _take_row(next(iter(sp.ValStream(tmp_path / "a.tar", **WORKLOADS[name].arguments()))), 0)
    _check(row, plain.decode(samples.pop(row["__key__"]), side))
    for key, value in plain.decode(*samples.values(), side).items():
        with pytest.raises(Failure, match=key):
            _check(row, {key: value})
