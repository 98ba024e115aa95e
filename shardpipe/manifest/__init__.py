"""The index of some tars: written, read and searched. Nothing here imports torch.

source        opens what a stream is given: a manifest, or tars
indexing/     scans tars, and has their manifest written
records       the rows of a CSV, JSON Lines or Parquet file
pool          the processes that scan and verify
format        the stored JSON, checked
stretches     those of large members, by digest
held          tiny members that are in the manifest, and in no tar
columns       a value for each sample
write         `ManifestWriter`, and one manifest from another
overwrite     what a new manifest would replace: refused, or backed up
location      a manifest on a disk or in a store
read          `Manifest`: the stored tables, memory-mapped
main_image    which member is a sample's main image or video
view          `View`: some of its samples, with their columns and repeats
windows/      parts of members as samples, in a manifest of their own
keys          samples found by key, in bulk
fingerprints  the same sample recognised in two manifests
checksums     the column that is the same for exact duplicates
"""
