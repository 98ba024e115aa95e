"""A manifest goes in, and a `Dataset` comes out: a `View` that users can narrow, weigh and read.

dataset    the public class, how it is saved, and what it prints
condition  the text that `where` takes, parsed into a test of the columns
split      a share held out, with no image on both sides
windows    `windows`, and the keys that name a window or its file
weights    `repeat` and `balance`, as each sample's visits in an epoch
samples    one sample, found by its index or key, and decoded
"""
