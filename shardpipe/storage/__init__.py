"""From a location to bytes. Network libraries are imported on first use.

urls         what users type, expanded to a list of shards
address      a remote location: the name that may be shown, and the secret that may not
listing      the shards of a folder or a glob in a store
access       `Remote`, and the secrets that no manifest keeps
shard        a shard as it was indexed, and a member's place in it
whole        a shard read once, from its first byte to its last
compression  a shard as one stream, unpacked if need be
disk         a passing fault of a network disk, tried again
mapping      a file in memory, with no descriptor held
reader       members by offset, checked against their CRC-32

stores/      each provider's endpoint, credentials and listing
links        the Hub's signed links, shared among a machine's processes
wire         one HTTP request and its redirects, with no secret in a log or an error
retry        which failures are tried again, how soon, and for how long
calls        a request to a store, its refusal explained; writing and listing
objects      an object in a store: checked for length and version, resumed after a cut
pipe         the output of a command
remote       the remote shards of a run, read many neighbouring members at a time
spool        a file in memory, in which fetched members wait for a worker

cache        the user's cache folder, and writes that happen whole or not at all
room         keeps that folder to its size, across processes
ranges       the cache of fetched ranges
unpacked     shards that cannot be read by offset, copied once to disk so that they can
"""
