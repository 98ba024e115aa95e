"""A source goes in, and the samples that a stream uses come out, with their members and buckets.

sources   what a source may be: one dataset, a `Mix` or a `Timeline`
catalog   what a manifest offers: its members or, if it was precomputed, its stored values
layout    which members are read for which batch keys, and which is the main image
grouping  which samples may share a batch: the meanings of `buckets`
tokens    what a sample's images and videos add to its length under `NativeSize`
filters   leaves out the samples that lack a member or break a limit
samples   the `Selection` that all of those make, its digest, and the rows of its samples
stored    keeps a large dataset's selection and plans in the cache, for other ranks and restarts
checks    what the index says of the fields before the first batch, and the refusals that follow
whole     the large members that are read whole, though a part of each would do
"""
