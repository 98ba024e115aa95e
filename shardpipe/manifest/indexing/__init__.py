"""A list of tars goes in, and a manifest comes out.

build           `build_manifest`: the steps below, in a row
cached          the same for a stream that is given tars, into the cache
scanners        many shards scanned side by side, and none twice
scan            one shard read from end to end
members         what each member's bytes tell, whether they are read or written
large           a member of any size, taken from a tar in bounded memory
shard_scan      its result: samples, members and errors
inherit         what earlier manifests pass on
merge           all scans made into one manifest, with the next three
review          the errors of all shards, reported together or recorded
overlap         shards that hold the same samples
join            the members of parallel tars, added to samples by key
member_columns  columns from the samples' own members
tables          columns from Parquet, CSV and JSON Lines, joined by key
"""
