"""The rows of a Mix are one table, so they are fetched as those of one dataset are."""

import numpy as np
from support import write_shards

import shardpipe as sp
from shardpipe.job import Rows
from shardpipe.stream.base import cursor_of


def test_each_row_has_its_own_sources_members_in_their_order(manifest, tmp_path):
    other = write_shards(tmp_path, 9, 1, make=lambda n, _: {f"s{n}.txt": b"a", f"s{n}.bin": b""})
    sources = {"big": manifest, "other": other}
    options = {"batch_size": 2, "decode": False}
    alone = {
        name: cursor_of(sp.ValStream(one, **options)).source.selection
        for name, one in sources.items()
    }
    mix = sp.Mix({name: (one, 1) for name, one in sources.items()})
    table = cursor_of(sp.TrainStream(mix, **options)).source.selection.rows(
        np.array([103, 7, 101, 0]), [4, 3, 2, 1]
    )

    expected = [
        alone[name].rows(np.array([number]), [seed])[0]._replace(source=name)
        for name, number, seed in [("other", 2, 4), ("big", 7, 3), ("other", 0, 2), ("big", 0, 1)]
    ]
    assert isinstance(table, Rows) and list(table) == expected
    assert [list(row.members) for row in table] == [list(row.members) for row in expected]
    assert list(table.moved(table.extents())) == expected


def test_a_batch_that_is_read_column_by_column_still_names_its_sources(tmp_path):
    texts = write_shards(tmp_path, 8, 1, make=lambda n, _: {f"{n}.txt": b"a"})
    mix = sp.Mix({"one": (texts, 1), "two": (texts, 1)})
    batch = next(iter(sp.TrainStream(mix, batch_size=16, decode=False)))
    assert sorted(batch["source"]) == ["one"] * 8 + ["two"] * 8
