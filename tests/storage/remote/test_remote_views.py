"""Views and timelines over shards in a store."""

import numpy as np
import pytest
from support import valid_keys, write_tar
from support.servers import Server

import shardpipe as sp


@pytest.mark.parametrize(("size", "cache_size"), [(2000, None), (30_000, None), (30_000, 10**8)])
def test_a_tenth_takes_under_twice_its_bytes_and_says_the_cost(tmp_path, size, cache_size):
    members = {f"{n}.{e}": bytes(s) for n in range(2560) for e, s in (("bin", size), ("txt", 50))}
    sp.build_manifest(write_tar(tmp_path / "a.tar", members), tmp_path / "a.json")
    with Server(tmp_path) as server:
        view = sp.Dataset(f"{server.url}/a.json").where(np.random.default_rng(0).random(2560) < 0.1)
        with pytest.warns(UserWarning, match=r"uses 11% .* takes about \d+ requests") as caught:
            stream = sp.ValStream(view, batch_size=16, decode=False, cache_size=cache_size)
        with sp.Loader(stream) as loader:
            assert valid_keys(loader) == view.keys()
        server.settle()
        reads = [seen for seen in server.reads() if seen.path.endswith(".tar")]
        assert sum(seen.sent for seen in reads) < 2 * view.column("bytes").sum()
        said = int(str(caught[0].message).split("takes about ")[1].split()[0])
        assert 0.7 * said < len(reads) < 1.1 * said


def test_the_shard_of_a_takedown_may_be_gone(server, tmp_path):
    data = sp.Dataset(f"{server.url}/train.json")
    rest = data.where(np.arange(120) >= 40)
    timeline = sp.Timeline({0: data, 2: rest.save(tmp_path / "rest.json")})
    with sp.Loader(sp.TrainStream(data, batch_size=8, decode=False)) as loader:
        seen, state = valid_keys(loader.batches(2)), loader.state_dict()
    assert data["00003"]["txt"] == "caption 3"
    (server.folder / "train-000.tar").unlink()
    with sp.Loader(sp.TrainStream(timeline, batch_size=8, decode=False)) as loader:
        loader.load_state_dict(state)
        assert sorted(valid_keys(loader)) == sorted(set(rest.keys()) - set(seen))
    with pytest.raises(sp.ShardpipeError, match=r"train-000\.tar"):
        sp.TrainStream(data, batch_size=8)


def test_a_table_in_a_store(server, tmp_path):
    (server.folder / "t.csv").write_text("key,n\n" + "".join(f"{n},{n}\n" for n in range(120)))
    source, table = f"{server.url}/train.json", f"{server.url}/t.csv"
    data = sp.Dataset(sp.build_manifest(source, tmp_path / "m.json", table=table))
    assert not any(seen.path.endswith(".tar") for seen in server.reads())
    assert data.where("n == 77")[0]["txt"] == "caption 77"
