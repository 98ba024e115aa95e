"""Samples go in, and tars with their index come out. `pack` and `precompute` write through here.

writer   `Writer`: one rank's samples, a shard after another
values   a Python value as a member's bytes
images   the same for pixels
columns  a `Writer`'s columns, checked at each sample
result   its files in the folder, and their manifest
shards   a tar and its index, made together
output   the folder, on a disk or in a store
"""
