"""Shards' URLs go in, and the samples or batches of a webdataset pipeline come out.

There is no index, so each worker reads whole shards and goes its own way.

source   `ShardList`: the URLs of this worker's shards, pass after pass
groups   its `source` argument, as named lists of shards
deal     which shards a worker gets in a pass, and how many workers a group gets
epochs   counts a DataLoader's iterators from inside its workers
url      a shard's URL on its way down a pipeline
reading  `read_shards`: URLs to undecoded samples
batches  `bucket_batches`: undecoded samples to batches
rows     a sample's members named, and its bucket found
queues   the shuffle, and rows that wait for their bucket to fill
"""
