"""The whole path in miniature, behind `shardpipe demo`.

data      captioned images and videos, drawn or taken from a folder, and written as shards
training  a tiny denoiser trained on two ranks, and resumed on one
"""
