"""A location goes in, and checked bytes come out. Network libraries are imported on first use.

locations/   what users type, expanded to a list of shards
address      a remote location: the name that may be shown, and the secret that may not
access       `Remote`, and the secrets that no manifest keeps
shard        a shard as it was indexed, and a member's extent in it
reader       members by offset, checked against their CRC-32
scattered    many small reads in one system call
local        neighbouring members of a path, in one long read
pieces       a large member, passed on a part at a time
sequential   a shard read once, from its first byte to its last
compression  a shard as one stream, unpacked if need be
filetypes    what a file is, if it is not the shard, list or manifest that it was taken for
disk         a passing fault of a network disk, tried again
retry        which failures of a store are tried again, how soon, and for how long
pipe         the output of a command
mapping      a file in memory, with no descriptor held
spool        a file in memory, in which fetched members wait for a worker
remote/      objects in stores, over HTTP
cache/       what is kept on the local disk
"""
