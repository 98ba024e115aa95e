"""Shards' URLs go in, and the samples or batches of a webdataset pipeline come out.

There is no index, so each worker reads whole shards and goes its own way.

source   `ShardList`: the URLs of this worker's shards, pass after pass
deal     which shards a worker gets in a pass, and how many workers a group of shards gets
reading  `read_shards`: URLs to undecoded samples
rows     names a sample's members, and finds its bucket
batches  `bucket_batches`: shuffles those rows, and makes a batch of each bucket that fills
"""
