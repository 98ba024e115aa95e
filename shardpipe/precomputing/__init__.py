"""A validation stream and a function go in, and a dataset of the function's values comes out.

Ranks never talk. Each has a fixed share of the source, does what the output lacks of it, and stores
that a shard at a time. Rank 0 then joins the shards to the source's index, in the source's order.

run       `precompute` itself, and the wait for the other ranks
task      what is to be done: the settings, and an id for each sample
function  tells the function that made some values from another
compare   whether stored samples come out the same again, but for rounding
share     one rank's samples, and their batches
tracking  which sample each row is, after a `batch_transform`
values    a function's values and a sample's size keys, as members of a tar
numbers   single numbers, which a record holds itself
parts     a shard and its record: written, and read back
result    the manifest

Streams read the result through `selection.catalog` and `decode.replay`.
"""
