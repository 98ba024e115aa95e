"""`Buckets.by`: what is measured, what is padded, and what is refused."""

import io
from itertools import islice

import numpy as np
import pytest
import safetensors.numpy
import webdataset as wds
from support import picture, valid_keys
from support.batches import tar_of
from support.groups import TOKENS, npy, write_tokens

import shardpipe as sp

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def in_stream(tar, buckets, **arguments):
    return list(sp.ValStream(tar, buckets=buckets, **{"batch_size": 8} | arguments))


def in_stage(tar, buckets, **arguments):
    stage = sp.bucket_batches(buckets, **{"batch_size": 8, "shuffle": 0} | arguments)
    return list(wds.DataPipeline(wds.SimpleShardList([tar]), sp.read_shards(), stage))


@pytest.fixture(params=[in_stream, in_stage])
def batches(request, tmp_path):
    """The batches of some samples, by their keys: "02" has the first and the third."""

    def batches(samples, buckets, **arguments):
        made = request.param(tar_of(tmp_path, samples), buckets, **arguments)
        return {"".join(valid_keys([batch])): batch for batch in made}

    return batches


def npz(**arrays):
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


def tensors(**arrays):
    return safetensors.numpy.save(arrays)


def pad(extension, **settings):
    return sp.Field(extension, collate="pad", **settings)


def test_edges_are_inclusive_and_each_has_its_batch_size(batches):
    samples = [{"npy": npy(np.ones((n, 2)))} for n in (4, 5, 0, 8, 9, 1, 6)]
    buckets = sp.Buckets.by("x", np.array([8, 4, 4]))
    made = batches(samples, buckets, fields={"x": pad("npy")}, batch_size={4: 3, 8: 2})
    shapes = {keys: tuple(batch["x"].shape) for keys, batch in made.items()}
    assert shapes == {"025": (3, 4, 2), "13": (2, 8, 2), "6": (1, 8, 2)}


def test_only_fields_as_long_as_the_measured_one_are_padded_to_the_edge(batches):
    samples = [
        {"npy": npy(np.ones(n)), "labels.npy": npy(np.ones(n)), "json": str([7] * (n - 2))}
        for n in (3, 5)
    ]
    fields = {"x": pad("npy"), "labels": pad("labels.npy"), "words": pad("json")}
    batch = batches(samples, sp.Buckets.by("x", [16.0]), fields=fields)["01"]
    assert [batch[name].shape[1] for name in fields] == [16, 16, 3]


def test_a_row_that_a_transform_has_lengthened_is_not_cut(batches):
    def doubled(sample):
        return sample | {"x": sample["x"].repeat(2)}

    samples, fields = [{"npy": npy(np.ones(n))} for n in (1, 3)], {"x": pad("npy")}
    batch = batches(samples, sp.Buckets.by("x", [4]), fields=fields, transform=doubled)["01"]
    assert batch["x"].shape == (2, 6) and batch["x_length"].tolist() == [2, 6]


def test_an_optional_field_that_is_lacking_has_no_length(batches):
    samples = [{"txt": "a"}, {"npy": npy(np.ones(7))}, {"npy": npy(np.ones(2))}]
    made = batches(samples, sp.Buckets.by("x", [4, 8]), fields={"x": pad("npy", optional=True)})
    assert made["02"]["x_length"].tolist() == [0, 2] and made["1"]["x"].shape == (1, 8)


def test_pictures_come_along_with_their_sizes(batches):
    samples = [{"npy": npy(np.ones(n)), "jpg": picture(48, 32)} for n in (9, 2, 12)]
    made = batches(samples, sp.Buckets.by("npy", [4, 16]), flip=True)
    assert made["02"]["image"].shape == (2, 3, 32, 48)
    assert made["1"]["original_size"].tolist() == [[32, 48]]


@pytest.mark.parametrize(("extension", "save"), [("npz", npz), ("safetensors", tensors)])
def test_tensors_that_others_wrote_are_grouped_by_shape(batches, extension, save):
    shapes = [(4, 8, 6), (4, 6, 8), (4, 8, 6), (4, 8)]
    samples = [{extension: save(z=np.ones(shape)), "jpg": picture(8, 8)} for shape in shapes]
    samples.append({extension: save(z=np.ones((4, 8)), other=np.ones(1))})
    fields = {"latent": sp.Field(extension, path="z")}
    made = batches(samples, sp.Buckets.by("latent"), fields=fields)
    shapes = {keys: tuple(batch["latent"].shape) for keys, batch in made.items()}
    assert shapes == {"02": (2, 4, 8, 6), "1": (1, 4, 6, 8), "34": (2, 4, 8)}


def test_stored_buckets_still_go_by_the_first_npy(batches):
    samples = [{"a.npz": npz(z=np.ones(n)), "npy": npy(np.ones(3))} for n in (1, 2)]
    assert list(batches(samples, "stored")) == ["01"]


def test_members_with_no_shape_in_the_index_say_what_to_do(tmp_path):
    tar = tar_of(tmp_path, [{"npz": b"no zip"}])
    with pytest.raises(sp.ShardpipeError, match="Run `shardpipe index` again"):
        in_stream(tar, sp.Buckets.by("npz"))


def test_samples_past_the_last_edge_are_counted(tmp_path):
    with pytest.warns(UserWarning, match=r'2 of 4 samples.*"tokens1-33".*past the last edge, 32'):
        sp.TrainStream(write_tokens(tmp_path, [32, 33, 1, 99]), **TOKENS)


def test_a_state_knows_the_edges_and_the_field(tmp_path):
    tar = tar_of(
        tmp_path, [{"a.npy": npy(np.ones(n)), "b.npy": npy(np.ones(9 - n))} for n in (1, 8)]
    )

    def stream(*by):
        return sp.TrainStream(tar, batch_size=1, buckets=sp.Buckets.by(*by))

    state = stream("a.npy", [4, 8]).state_dict()
    stream("a.npy", [8.0, 4.0]).load_state_dict(state)
    for other in stream("b.npy", [4, 8]), stream("a.npy", [5, 8]), stream("a.npy"):
        with pytest.raises(sp.ShardpipeError, match="The state was saved with another"):
            other.load_state_dict(state)


@pytest.mark.parametrize("name", ["token", "txt", "image"])
def test_a_name_that_has_no_length_is_refused(batches, name):
    samples = [{"npy": npy(np.ones(2)), "txt": "a", "jpg": picture(8, 8)}]
    fields = {"tokens": "npy", "txt": "txt", "image": "jpg"}
    with pytest.raises(sp.ShardpipeError, match=rf'by\("{name}"\) names no'):
        batches(samples, sp.Buckets.by(name, [4]), fields=fields)


@pytest.mark.parametrize(
    "edges", [[], 64, "64,128", [-1], [float("nan")], [float("inf")], ["64"], range(10**9)]
)
def test_bad_edges_are_refused(edges):
    with pytest.raises(sp.ShardpipeError, match="edges"):
        sp.Buckets.by("tokens", edges)


@pytest.fixture
def documents(tmp_path):
    """Lists of numbers in JSON, of the lengths 3, 8, 1 and 5, and arrays of one length."""
    samples = [{"json": str([1] * n), "npy": npy(np.ones(2))} for n in (3, 8, 1, 5)]
    return sp.Dataset(tar_of(tmp_path, samples))


@pytest.mark.parametrize(
    ("name", "edges", "widths"),
    [("n", [4, 9], [4, 9]), ("n", [4.0, 9.0], [3, 8]), ("ids", [4.0, 9.0], [4, 9])],
)
def test_a_column_groups_and_whole_edges_pad(documents, name, edges, widths):
    data = documents.with_column(name, [3, 8, 1, 5])
    made = in_stream(data, sp.Buckets.by(name, edges), fields={"ids": pad("json")})
    assert [batch["__key__"] for batch in made] == [["0", "2"], ["1", "3"]]
    assert [batch["ids"].shape[1] for batch in made] == widths


def test_a_column_with_a_field_s_name_pads_only_that_field_to_the_edge(documents):
    data, fields = documents.with_column("ids", [3, 8, 1, 5]), {"ids": pad("json"), "x": pad("npy")}
    (batch,) = in_stream(data, sp.Buckets.by("ids", [64]), fields=fields)
    assert [batch[name].shape[1] for name in fields] == [64, 2]


def test_a_column_s_gaps_and_excesses_are_counted_and_an_equal_value_fits(documents):
    data = documents.with_column("s", np.array([0.1, np.nan, 0.11, 0.05], np.float32))
    with pytest.warns(UserWarning) as caught:
        assert valid_keys(in_stream(data, sp.Buckets.by("s", [0.1]))) == ["0", "3"]
    gap, excess = (str(warning.message) for warning in caught)
    assert '"1": it has no single array or number in "s"' in gap
    assert '"2": its "s" is past the last edge, 0.1' in excess


def test_a_column_follows_its_view_and_a_state_knows_it(documents):
    def stream(lengths):
        data = documents.with_column("n", lengths).exclude(["0"])
        return sp.TrainStream(data, buckets=sp.Buckets.by("n", [4, 8]), batch_size={4: 1, 8: 2})

    first = stream([3, 8, 1, 5])
    state = first.state_dict()
    assert sorted(sorted(batch["__key__"]) for batch in islice(first, 2)) == [["1", "3"], ["2"]]
    stream([9, 7, 2, 6]).load_state_dict(state)
    with pytest.raises(sp.ShardpipeError, match="The state was saved with another"):
        stream([3, 1, 8, 5]).load_state_dict(state)


@pytest.mark.parametrize(
    ("by", "message"),
    [
        (("npy", [4]), "both a column and an array field"),
        (("bytes",), "needs edges"),
        (("kind", [4]), "does not hold numbers"),
        (("knid", [4]), "The columns are .*kind.*Such fields: npy.*--column json"),
    ],
)
def test_columns_that_cannot_be_grouped_by_are_refused(documents, by, message):
    data = documents.with_column("npy", [1] * 4).with_column("kind", list("abab"))
    with pytest.raises(sp.ShardpipeError, match=message):
        in_stream(data, sp.Buckets.by(*by))
