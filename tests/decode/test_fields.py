"""`Field`: parts of members, decoders of the user's own, members that may lack, and collation."""

import io
import json
import threading

import numpy as np
import pytest
import safetensors.torch
import torch
from support import picture
from support.batches import WAYS, from_stream

import shardpipe as sp

JPEG = picture(40, 40)
both_ways = pytest.mark.parametrize("make", WAYS)


def column(folder, documents, make=from_stream, **settings):
    samples = [{"json": json.dumps({"v": value})} for value in documents]
    return make(folder, samples, fields={"v": sp.Field("json", path="v", **settings)})


@both_ways
def test_paths_reach_into_documents(tmp_path, make):
    np.savez(file := io.BytesIO(), **{"clip.text": np.arange(3, dtype=np.float16)})
    document = {"meta": {"captions": ["a cat", "a pet"]}, "objects": [{"n": 1}, {"n": 2}]}
    fields = {
        "caption": sp.Field("json", path="meta.captions.0"),
        "numbers": sp.Field("json", path="objects.n"),
        "embedding": sp.Field("npz", path="clip.text"),
    }
    batch = make(
        tmp_path, [{"json": json.dumps(document), "npz": file.getvalue()}] * 2, fields=fields
    )
    assert batch["caption"] == ["a cat"] * 2 and batch["numbers"] == [[1, 2]] * 2
    assert (
        batch["embedding"].dtype == torch.float16 and batch["embedding"].tolist() == [[0, 1, 2]] * 2
    )


@pytest.mark.parametrize(
    ("document", "cause"),
    [({"text": 1}, r'no key "caption" \(the keys are text'), ({"caption": None}, "null")],
)
def test_a_path_that_leads_nowhere_is_a_fault_unless_the_field_is_optional(
    tmp_path, document, cause
):
    samples = [{"json": json.dumps(document)}]
    with pytest.raises(sp.ShardpipeError, match=f"{cause}.*optional=True"):
        from_stream(tmp_path, samples, fields={"c": sp.Field("json", path="caption")})
    fields = {"c": sp.Field("json", path="caption", optional=True)}
    assert from_stream(tmp_path, samples, fields=fields)["c"] == [None]


@both_ways
def test_a_member_stays_bytes_while_pictures_decode(tmp_path, make):
    fields = {"image": "jpg", "file": sp.Field("jpg", decode=False)}
    batch = make(tmp_path, [{"jpg": JPEG}] * 2, buckets=["8x8"], fields=fields)
    assert batch["file"] == [JPEG] * 2 and batch["image"].shape == (2, 3, 8, 8)


@both_ways
def test_a_users_decoder_runs_off_the_main_thread(tmp_path, make):
    threads = set()

    def number(data):
        threads.add(threading.current_thread())
        return ["cat", "dog"].index(data.decode())

    fields = {"label": sp.Field("cls", decode=number), "name": sp.Field("cls", decode=bytes.decode)}
    batch = make(tmp_path, [{"cls": "dog"}, {"cls": "cat"}], fields=fields)
    assert batch["label"].tolist() == [1, 0] and batch["name"] == ["dog", "cat"]
    assert threading.main_thread() not in threads


def test_an_exception_in_a_users_decoder_is_that_samples_fault(tmp_path):
    samples, fields = [{"x": "1"}, {"x": "two"}], {"x": sp.Field("x", decode=int)}
    with pytest.raises(sp.ShardpipeError, match=r"\.x: decode raised ValueError") as caught:
        from_stream(tmp_path, samples, fields=fields)
    assert isinstance(caught.value.__cause__, ValueError)
    batch = from_stream(tmp_path, samples, fields=fields, on_error="skip")
    assert batch["valid"].tolist() == [True, False]


@both_ways
@pytest.mark.parametrize("batch_size", [1, 3])
def test_an_optional_member_is_a_list_whether_or_not_a_row_lacks_it(tmp_path, make, batch_size):
    samples = [{"jpg": JPEG, "cls": "7"}, {"jpg": JPEG}, {"jpg": JPEG, "cls": "9"}]
    fields = {"image": "jpg", "label": sp.Field("cls", optional=True)}
    batch = make(tmp_path, samples, fields=fields, batch_size=batch_size)
    assert batch["label"] == [7, None, 9][:batch_size]


@both_ways
@pytest.mark.parametrize("field", [sp.Field("*.jpg"), sp.Picture("*.jpg", size=16)], ids=repr)
def test_a_star_gives_any_number_of_pictures_in_their_order(tmp_path, make, field):
    def alone(jpeg):
        return from_stream(tmp_path, [{"jpg": jpeg}], buckets=["16x16"])["image"][0]

    jpegs = {f"{n}.jpg": picture(40 + 10 * n, 40, n) for n in (0, 2, 10, 1)}
    samples = [{"jpg": JPEG} | dict(list(jpegs.items())[:count]) for count in range(5)]
    batch = make(tmp_path, samples, buckets=["16x16"], fields={"image": "jpg", "more": field})
    assert list(map(len, batch["more"])) == [0, 1, 2, 3, 4]
    for found, number in zip(batch["more"][4], (0, 1, 2, 10), strict=True):
        assert torch.equal(found, alone(jpegs[f"{number}.jpg"]))


@both_ways
def test_a_column_is_collated_as_its_field_asks(tmp_path, make):
    assert column(tmp_path, [1, 2], make, collate="list")["v"] == [1, 2]
    assert column(tmp_path, [[1, 2], [3, 4.5]], make, collate="stack")["v"].tolist() == [
        [1, 2],
        [3, 4.5],
    ]
    assert column(tmp_path, ["a", "b"], make, collate="+".join)["v"] == "a+b"
    padded = column(
        tmp_path, [[[1, 2]], [], None, [[3, 4], [5, 6]]], make, collate="pad", optional=True
    )
    nothing = [[0, 0], [0, 0]]
    assert padded["v"].tolist() == [[[1, 2], [0, 0]], nothing, nothing, [[3, 4], [5, 6]]]
    assert padded["v"].dtype == torch.int64 and padded["v_length"].tolist() == [1, 0, 0, 2]


@pytest.mark.parametrize(
    ("values", "collate", "cause"),
    [
        ([[1], [1, 2]], "stack", r'"1".*shape \(2,\) differs.*"pad"'),
        ([1, "a"], "stack", "not numbers"),
        ([[[1]], [[1, 2]]], "pad", "in more than axis 0.*the axis that varies first"),
        ([1, "a"], sum, "raised TypeError"),
    ],
)
def test_a_column_never_changes_its_type_to_fit_a_value(tmp_path, values, collate, cause):
    with pytest.raises(sp.ShardpipeError, match=cause):
        column(tmp_path, values, collate=collate)


def test_undecoded_bytes_cannot_be_padded(tmp_path):
    with pytest.raises(sp.ShardpipeError, match="Give the field a decode= function"):
        from_stream(tmp_path, [{"wav": b"RIFF"}], fields={"v": sp.Field("wav", collate="pad")})


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (lambda: {"a": sp.Field("txt", path="x")}, "reaches into JSON"),
        (lambda: {"a": sp.Field("json", path="x", decode=False)}, "needs decode=True"),
        (lambda: {"a": sp.Field("json", path=["x"])}, "keys joined by dots"),
        (lambda: {"a": sp.Field("json", collate="cat")}, "collate"),
        (lambda: {"a": sp.Field("npy", optional=True, collate="stack")}, "cannot be stacked"),
        (lambda: {"a": sp.Field("npy", collate="pad"), "a_length": "cls"}, "adds the key"),
        (lambda: {"a": sp.Picture("txt", size=8)}, "must be a picture"),
        (lambda: {"a": sp.Field(sp.Picture("jpg", size=8))}, "one field inside another"),
    ],
)
def test_wrong_fields_name_their_cause(manifest, fields, cause):
    with pytest.raises(sp.ShardpipeError, match=cause):
        sp.ValStream(manifest, batch_size=1, fields=fields())


@both_ways
@pytest.mark.parametrize("extension", ["npz", "safetensors"])
def test_a_mask_inside_an_archive_follows_the_crop_and_flip(tmp_path, make, extension):
    depth, other = np.arange(1600, dtype="f4").reshape(40, 40) % 251, np.zeros((20, 90, 2), "f4")
    np.save(plain := io.BytesIO(), depth)
    np.savez(npz := io.BytesIO(), depth=depth, other=other)
    tensors = {"depth": torch.tensor(depth).bfloat16(), "other": torch.tensor(other)}
    archive = npz.getvalue() if extension == "npz" else safetensors.torch.save(tensors)
    samples = [{"jpg": JPEG, "npy": plain.getvalue(), extension: archive}] * 6

    def batch(**settings):
        fields = {"image": "jpg", "a": sp.Mask("npy"), "b": sp.Mask(extension, **settings)}
        return make(tmp_path, samples, fields=fields, buckets=["16x20"], flip=True)

    found = batch(path="depth")
    assert found["flipped"].any() and found["b"].equal(found["a"])
    with pytest.raises(sp.ShardpipeError, match='there is no key "deep"'):
        batch(path="deep")
    with pytest.raises(sp.ShardpipeError, match="would be stretched"):
        batch(path="other")
    with pytest.raises(sp.ShardpipeError, match="with path="):
        batch()
