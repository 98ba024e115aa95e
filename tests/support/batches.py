"""One batch of all the samples given, made in each of the ways that there are."""

import webdataset as wds

import shardpipe as sp
from support import write_tar


def tar_of(folder, samples):
    """Each sample is a dict by extension. Their keys are 0, 1 and so on."""
    members = {
        f"{key}.{extension}": data.encode() if isinstance(data, str) else data
        for key, sample in enumerate(samples)
        for extension, data in sample.items()
    }
    return write_tar(folder / "samples.tar", members)


def from_stream(folder, samples, **arguments):
    stream = sp.ValStream(tar_of(folder, samples), **{"batch_size": len(samples)} | arguments)
    return next(iter(stream))


def from_stage(folder, samples, buckets=None, **arguments):
    stage = sp.bucket_batches(buckets, **{"batch_size": len(samples), "shuffle": 0} | arguments)
    shards = wds.SimpleShardList([tar_of(folder, samples)])
    return next(iter(wds.DataPipeline(shards, sp.read_shards(), stage)))


WAYS = from_stream, from_stage
