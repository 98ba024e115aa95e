"""Bytes that were dear to get go in, and come out again for any process of the machine.

ranges    the ranges that were fetched from stores
plans     what one process has worked out for a large dataset, for all to map
folder    the cache folder, kept to its size across processes
eviction  what the folder holds, what goes first, and the pins that keep a thing in use

Copies of shards (`storage.unpacked`), scans, manifests and the pixel cache share that folder.
"""
