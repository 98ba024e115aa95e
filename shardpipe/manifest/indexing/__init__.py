"""A list of tars goes in, and a manifest's JSON and tables come out.

build        `build_manifest`, and a stream's source: the steps below, in a row
outputs      the folder of `precompute`, which is refused as a source
scan         one shard's samples, or its faults
shard_scan   a scan's result, kept in the cache so that no shard is scanned twice
conditions   what a scan depends on, apart from the tar
versions     whether remote shards have changed, asked once for a machine's ranks
scanners     many shards scanned side by side
distributed  the same on many machines
merge        all scans made ready for writing, by the next five
review       the faults of all shards, reported together or recorded
dots         whether a dot in a name starts a field or belongs to the key
overlap      shards that hold the same samples
join         the members of parallel tars, added to samples by key
subset       samples kept or excluded by a list of keys
inherited    the roles and columns that earlier manifests pass on
write        the stored format
annotate     the same with columns, which come from the next three

member_columns  values in the samples' own members
tables          rows joined to the samples by key
table_files     Parquet, CSV and JSON lines
"""
