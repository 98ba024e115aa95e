"""Rasters and volumes of any type and channels, as an `Array` field reads them.

codec   the codec, which puts the others together
files   a member's bytes to an array with its channels first
ranged  a large npy, of which only the part that is cut is read
fit     an array cut, resampled and mirrored
"""
