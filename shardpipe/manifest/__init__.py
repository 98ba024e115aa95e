"""From tars to what is in them. Nothing here imports torch.

tar         walks the entries of a tar stream
names       a member's name: its key and extension, or litter
probe       the shape of a picture or array, from its header
scan        one shard's samples, or its faults
part        a scan's result, kept in the cache so that no shard is scanned twice
conditions  what a scan depends on, apart from the tar
scanners    processes that scan shards side by side
ranks       the same on many machines
review      the faults of all shards, reported together or recorded
dots        whether a dot in a name starts a field or belongs to the key
overlap     shards that hold the same samples
join        the members of parallel tars, added to samples by key
subset      samples kept or excluded by a list of keys
write       parts merged into the stored format (docs/manifest.md)
place       a manifest on a disk or in a store
packed      the marks that `pack` leaves and `inspect` reads
head        the stored JSON, checked
read        the stored format, memory-mapped
verify      every member read back, on all cores
build       all of these in a row: `build_manifest`
"""
