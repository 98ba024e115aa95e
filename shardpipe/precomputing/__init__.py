"""A validation stream and a function go in, and a dataset of the function's values comes out.

Ranks never talk. Each has a fixed share of the source, does what the output lacks of it, and stores
that a shard at a time. Rank 0 then joins the shards to the source's index, in the source's order.

run       `precompute` itself, and the wait for the other ranks
task      what is to be done: the settings, and an id for each sample
function  tells the function that made some values from another
share     one rank's samples, and their batches
values    a function's values, as members of a tar
sizes     whose size keys a sample keeps, when the source is itself a result
parts     a shard and its record: written, and read back
output    the folder, on a disk or in a store
result    the manifest
"""
