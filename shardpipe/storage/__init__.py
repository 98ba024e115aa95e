"""From a location to bytes.

urls         what users type, expanded to a list of shards
shard        a shard as it was indexed, and a member's place in it
whole        a shard read once, from its first byte to its last
compression  a shard as one stream, unpacked if need be
reader       members by offset, checked against their CRC-32
unpacked     compressed shards, unpacked once to disk so that they can be read by offset
cache        the user's cache folder, and writes that happen whole or not at all
"""
