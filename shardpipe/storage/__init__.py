"""A location goes in, and checked bytes come out. Network libraries are imported on first use.

From the user's side down; none imports one that is listed before it:

options        `Remote`, and `StorageOptions`: how a run reaches its shards and the cache
locations/     what users type, expanded to a list of shards
reader         members by offset, checked against their CRC-32
scattered      many small reads in one system call
remote_shards  a run's shards in stores, read by range, through the cache or from a copy
unpacked       shards that cannot be read by offset, copied once so that they can
sequential     a file read once from front to back: on a disk, in a store, or from a command
compression    compressed shards and members
tar            the entries of a tar, and the keys and extensions in their names
tar_writer     samples written as WebDataset tars
filetypes      what a file is, if it is not the shard, list or manifest that it was taken for
remote/        objects in stores, over HTTP
cache/         what is kept on the local disk

What they all build on:

stretches      parts of a large member, each checked as a whole member is
shard          a shard as it was indexed, and a member's extent in it
address        paths, and remote locations with their secrets
retry          which failures are tried again, how soon, and for how long
files          atomic writes, file locks and private folders
memory         files in memory, and files mapped into it
"""
