"""A manifest goes in, and a `Dataset` comes out: a `View` that users can narrow, weigh and read.

dataset  the public class
samples  one sample, found by index or key and decoded
display  what a dataset prints
"""
