"""Tars go in, and their index comes out, with lookups in it. Nothing here imports torch.

indexing/  scans tars and writes a manifest
location   a manifest on a disk or in a store
head       the stored JSON, checked
read       `Manifest`: the stored tables, memory-mapped
verify     every member read back, on all cores
pool       the processes that scan and verify
packed     the marks that `pack` leaves and `inspect` reads
"""
