"""Tars go in, and their index comes out, with lookups in it. Nothing here imports torch.

indexing/  scans tars and writes a manifest
location   a manifest on a disk or in a store
head       the stored JSON, checked
read       `Manifest`: the stored tables, memory-mapped
files      its two files, put in place
kept       what a new one would overwrite: refused, or kept beside it
columns    a value for each sample
extras     its columns, its repeats, and the dataset that it was cut from
rewrite    one manifest from another, with fewer samples or other extras
keys       samples found by key, in bulk; `fingerprints` tells them across manifests
clips      whether it knows its clips, or has them only as bytes
verify     every member read back, on all cores
pool       the processes that scan and verify
packed     the marks that `pack` leaves and `inspect` reads; `precomputed` has those of `precompute`
"""
