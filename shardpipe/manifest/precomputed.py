"""The marks that `precompute` leaves in a dataset, and that a stream reads."""

ENTRY = "precomputed"  # in the manifest's JSON
SIZES = "precompute.json"  # the member with the size keys of the picture that was encoded
SIZES_COLUMN = "\1sizes"  # that member among a stream's columns; it is no batch key
AXES = "axes"  # in that member: the most that a value made from that picture has, up to 2
RECORDS, RECORD_FORMAT = "records", "shardpipe-precomputed"  # a folder, with a file for each tar
