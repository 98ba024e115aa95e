"""Both ends of the transport in one process, over a real socket and real shared memory."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import shardpipe as sp
from shardpipe.runtime.workers.transport import Channel, Receiver, Sender

SIZE = 1 << 17
MOST = 4


class Link:
    def __init__(self, near, far, pool):
        self.sender, self.receiver = Sender(Channel(far), MOST), Receiver(Channel(near))
        self._pool = pool

    def carry(self, value):
        self.sender.take_back(self.receiver.returns())
        received = self._pool.submit(self.receiver.receive)
        self.sender.send(value)
        return received.result()

    def batch(self, fill):
        """A tensor that was made in a slab, as pictures are."""
        self.sender.take_back(self.receiver.returns())
        return self.carry(torch.from_numpy(self.sender.buffers.allocate(SIZE)).fill_(fill))


@pytest.fixture
def link():
    near, far = socket.socketpair()
    with ThreadPoolExecutor(1) as pool, near, far:
        yield Link(near, far, pool)


def stored(tensors):
    return sum(
        {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values()
    )


def open_files():
    return len(os.listdir("/dev/fd"))


class Picture(torch.Tensor):
    pass


@pytest.mark.parametrize("side", [4, 400])
@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.T,
        lambda t: t[1:, 1::2],
        lambda t: t[2, 3],
        lambda t: t[:0],
        lambda t: t[1].expand(5, -1),
        lambda t: t.bfloat16()[1:],
        lambda t: t > 0,
        lambda t: torch.complex(t, t).conj(),
        lambda t: t.requires_grad_(),
        lambda t: t.as_subclass(Picture)[1:],
        torch.nn.Parameter,
    ],
)
def test_a_tensor_arrives_as_it_was(link, side, view):
    sent = view(torch.randn(side, side))
    got = link.carry({"x": [sent], "n": np.arange(side**2), "s": "text"})
    [tensor] = got["x"]
    assert (type(tensor), tensor.dtype) == (type(sent), sent.dtype) and torch.equal(tensor, sent)
    assert tensor.requires_grad == sent.requires_grad
    assert (got["n"] == np.arange(side**2)).all() and got["s"] == "text"


@pytest.mark.parametrize("side", [4, 400])
@pytest.mark.parametrize("kind", [torch.Tensor, Picture])
def test_views_are_sent_once_and_stay_views(link, side, kind):
    whole = torch.zeros(side, side).as_subclass(kind)
    whole.note = "kept"
    octets = whole.view(torch.uint8).flatten()[5:]
    got, again, *views = link.carry([whole, whole, octets, whole[:, 1], *whole])
    assert got is again and got.note == "kept" and stored([got, *views]) == whole.nbytes
    got.view(torch.uint8).fill_(1)
    assert all(view.all() for view in views)


def test_views_of_two_types_keep_their_places(link):
    whole = torch.arange(100)
    sent = whole.view(torch.uint8)[3:50], whole[2:]
    assert all(map(torch.equal, link.carry(sent), sent))


def test_only_the_used_part_of_a_large_tensor_is_sent(link):
    table = torch.randn(1000, 1000)
    for sent in [table[500]], [table[:, 7]], [table[:0]], [table[0], table[0, :9], table[-1]]:
        got = link.carry(sent)
        assert all(map(torch.equal, got, sent)) and stored(got) <= 2 * table[0].nbytes
    assert got[0].data_ptr() == got[1].data_ptr()


def test_a_tensor_made_in_a_slab_is_not_copied(link):
    made = torch.from_numpy(link.sender.buffers.allocate(SIZE)).fill_(1)
    got = link.carry(made[::8])
    made.fill_(2)
    assert (got == 2).all()


def test_a_slab_is_filled_again_only_after_its_last_view(link):
    batch = link.batch(1)
    address, view = batch.data_ptr(), batch[5:].numpy()
    del batch
    other = link.batch(2)
    assert other.data_ptr() != address and (view == 1).all()
    del view
    assert link.batch(3).data_ptr() == address


def test_a_list_of_large_tensors_takes_one_slab(link):
    rows = [torch.full([SIZE + n], n, dtype=torch.uint8) for n in range(3 * MOST)]
    rows.append(torch.arange(SIZE, dtype=torch.float64))
    received = link.carry(rows)
    assert all(map(torch.equal, received, rows)) and not received[-1].data_ptr() % 64
    assert len(link.sender.buffers.in_use()) == 1 and link.receiver.last_bytes > 20 * SIZE
    assert link.batch(7).eq(7).all() and len(link.sender.buffers.in_use()) == 2


def test_keeping_every_batch_takes_no_more_files(link):
    before = open_files()
    kept = [link.batch(fill) for fill in range(3 * MOST)]
    assert open_files() <= before + 2 * MOST
    link.receiver.forget()
    assert open_files() <= before + MOST
    assert all((batch == fill).all() for fill, batch in enumerate(kept))


def test_a_fork_gives_each_side_a_batch_of_its_own(link):
    go, tell = os.pipe()
    held, changed, scribbled = link.batch(1), link.batch(2), link.batch(3)
    if not (child := os.fork()):
        try:
            os.read(go, 1)
            scribbled.numpy()[:] = 0
            os._exit(0 if (held.numpy() == 1).all() and (changed.numpy() == 2).all() else 1)
        finally:
            os._exit(2)
    changed.zero_()
    held = None
    for _ in range(2 * MOST):
        assert (link.batch(9) == 9).all()
    os.write(tell, b"x")
    assert os.waitpid(child, 0)[1] == 0 and (scribbled == 3).all() and not changed.any()
    os.close(go)
    os.close(tell)


def test_forking_often_neither_piles_up_slabs_nor_ends_the_sharing(link):
    before = open_files()
    for fill in range(3 * MOST):
        batch = link.batch(fill)
        os.waitpid(os.fork() or os._exit(0), 0)
        assert (batch == fill).all() and open_files() <= before + 4
    test_a_tensor_made_in_a_slab_is_not_copied(link)


def test_a_default_socket_timeout_changes_nothing():
    socket.setdefaulttimeout(1e-6)
    try:
        near, far = socket.socketpair()
        with ThreadPoolExecutor(1) as pool, near, far:
            link = Link(near, far, pool)
            assert link.batch(1).all() and len(link.carry(bytes(1 << 22))) == 1 << 22
    finally:
        socket.setdefaulttimeout(None)


def test_what_cannot_be_pickled_is_refused_before_anything_is_sent(link):
    with pytest.raises(sp.ShardpipeError, match="num_workers=0"):
        link.sender.send([torch.zeros(SIZE), lambda: None])
    assert link.carry("next") == "next"


@pytest.mark.parametrize("workers", [0, 1])
def test_the_default_device_reaches_neither_batches_nor_transforms(manifest, workers):
    def noise(sample):
        return sample | {"noise": torch.rand(2)}

    def first():
        stream = sp.TrainStream(manifest, batch_size=4, buckets=["64x48"], transform=noise)
        [batch] = sp.Loader(stream, num_workers=workers).batches(1)
        return [value for value in batch.values() if isinstance(value, torch.Tensor)]

    expected = first()
    with torch.device("meta"):
        within = first()
    torch.set_default_device("meta")
    try:
        after = first()
        assert torch.empty(1).is_meta
    finally:
        torch.set_default_device(None)
    for got in within, after:
        assert all(a.is_cpu and torch.equal(a, b) for a, b in zip(got, expected, strict=True))


def test_large_bytes_stay_out_of_the_socket_while_there_is_a_slab_for_them(link, monkeypatch):
    sent, send = [], Channel.send
    monkeypatch.setattr(Channel, "send", lambda *a: sent.append(len(a[1])) or send(*a))
    batches = [{"mp4": [bytes([n]) * (1 << 20), b"short"], "n": torch.tensor(n)} for n in range(9)]
    assert list(map(link.carry, batches)) == batches and max(sent) < 1000
    _kept = [link.batch(n) for n in range(MOST)]
    larger = [bytes(range(256)) * 20_000]
    assert link.carry(larger) == larger and max(sent) > len(larger[0])
