"""Samples go in, and tars with their index come out. `pack` and `precompute` write through here.

shards  a tar and its index, made together
output  the folder, on a disk or in a store
"""
