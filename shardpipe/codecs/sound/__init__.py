"""A recording's or a clip's bytes go in. Its length, or a stretch of its sound, comes out.

A recording is a member with sound alone. Its times count from its first sample, and a clip's from
its first frame. The packets of both come from `video.tracks`.

codec    the codec, which calls the rest
packets  when a track is heard, which packets a stretch of it needs, and their decoding
samples  the decoded sound mixed down, resampled and put where its timestamps say
padding  rows of several lengths as one batch
"""
