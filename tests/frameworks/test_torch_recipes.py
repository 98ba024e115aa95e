"""Plain PyTorch, its distributed checkpoints, torchdata and device meshes."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor

from support import run, torchrun, valid_keys
from support.frameworks import EPOCHS, HERE, SAVED, TRAIN, VAL, VAL_MEAN, Launch, joined


def test_two_machines(tmp_path, subtests):
    launch = Launch(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def machine(number):
        launcher = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=1"
        place = "--nnodes=2", f"--node-rank={number}"
        meeting = "--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"
        run(*launcher, *place, *meeting, HERE / "ranks_torch.py", **launch.options)

    with ThreadPoolExecutor() as pool:
        list(pool.map(machine, range(2)))
    results = launch.results()

    for heading in "PyTorch", "torch.distributed.checkpoint", "StatefulDataLoader":
        for when in SAVED:
            with subtests.test(f"{heading} resumes with the next batch: {when}"):
                launch.check_resume(results[f"{heading}, {when}"])

    with subtests.test("a distributed checkpoint carries changes of the global batch size"):
        batches = joined(results["rescaled"])
        assert [len(batch["valid"]) for batch in batches[:5]] == [16, 16, 6, 6, 10]
        assert sorted(valid_keys(batches)) == [f"{number:05}" for number in range(TRAIN)]

    with subtests.test("validation counts each sample once, and its fillers not at all"):
        lives = [rank["second"] for rank in results["PyTorch, epoch's end"]]
        batches = joined([life["val"] for life in lives])
        assert not all(all(batch["valid"]) for batch in batches)
        assert sorted(valid_keys(batches)) == sorted([f"v{n:05}" for n in range(VAL)] * 2)
        for life in lives:
            printed = [line[:2] for line in life["printed"]]
            assert printed == [[epoch, {"loss": VAL_MEAN}] for epoch in range(1, EPOCHS)]

    with subtests.test("ranks need not have values under the same names"):
        assert results["means"] == [{"both": 11.5, "one": 5}] * 2


def test_two_replicas_of_two_ranks(tmp_path, subtests):
    launch = Launch(tmp_path)
    torchrun(4, HERE / "ranks_mesh.py", **launch.options)
    results = launch.results()

    for when in SAVED:
        with subtests.test(f"both ranks of a replica get its batches, and resume: {when}"):
            ranks = results[when]
            launch.check_resume(ranks[0::2])
            launch.check_resume(ranks[1::2])
            assert [rank["second"]["printed"][-1][1] for rank in ranks] == [{"loss": VAL_MEAN}] * 4

    with subtests.test("random transforms agree within a replica"):
        noise = results["noise"]
        assert noise[0] == noise[1] != noise[2] == noise[3]

    with subtests.test("means are taken over the group alone"):
        assert [means["rank"] for means in results["means"]] == [1, 2, 1, 2]
