"""One rank of a torchrun launch: runs every case under every kind of DataLoader, and saves it."""

import os
import pickle
import sys
import warnings
from itertools import islice
from pathlib import Path

import torch.distributed as dist
import webdataset as wds
from torch.utils.data import DataLoader, IterableDataset

import shardpipe as sp

LOADERS = {  # workers, how they start, and whether they persist
    "none": (0, None, False),
    "1 forked": (1, "fork", False),
    "2 forked": (2, "fork", False),
    "2 forked, persistent": (2, "fork", True),
    "1 spawned, persistent": (1, "spawn", True),
    "2 spawned": (2, "spawn", False),
}
EPOCHS = 2
SHARDS, SAMPLES = 12, 4  # of each shard


class Cases(IterableDataset):
    """Yields what a worker gets from each case, as one item: spawning a worker is slow."""

    def __init__(self, folder):
        source = {"16:9": f"{folder}/wide-{{000..008}}.tar", "1:1": f"{folder}/square-00?.tar"}

        def batches(**options):
            stage = sp.bucket_batches(32, batch_size=4, shuffle=8, seed=0)
            return wds.DataPipeline(
                sp.ShardList(source, **options), wds.tarfile_to_samples(), stage
            )

        self.cases = {
            "shards": (sp.ShardList(source, seed=0), SHARDS),
            "one shard": (sp.ShardList(f"{folder}/wide-000.tar"), 3),
            "finite": (sp.ShardList(source, infinite=False), None),
            "batches": (batches(seed=0), 6),
            "finite batches": (batches(infinite=False), None),
            "one bucket": (
                wds.DataPipeline(
                    sp.ShardList(source, one_bucket_per_worker=True),
                    sp.read_shards(),
                    wds.decode("rgb8"),
                    wds.to_tuple("jpg", "__bucket__"),
                    wds.batched(6),
                ),
                4,
            ),
        }

    def __iter__(self):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            seen = {name: list(islice(data, count)) for name, (data, count) in self.cases.items()}
        seen["warnings"] = [str(w.message) for w in caught if w.category is sp.ShardpipeWarning]
        yield pickle.dumps(seen)


def main(folder):
    # Only the process group knows the rank, and it is made after the datasets.
    rank, world_size = int(os.environ.pop("RANK")), int(os.environ.pop("WORLD_SIZE"))
    datasets = {name: Cases(folder) for name in LOADERS}
    dist.init_process_group("gloo", rank=rank, world_size=world_size)
    seen = {}
    for name, (workers, start, persistent) in LOADERS.items():
        loader = DataLoader(
            datasets[name],
            batch_size=None,
            num_workers=workers,
            multiprocessing_context=start,
            persistent_workers=persistent,
        )
        seen[name] = [list(map(pickle.loads, loader)) for _ in range(EPOCHS)]
    Path(folder, f"rank{rank}.pickle").write_bytes(pickle.dumps(seen))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
