"""The whole path in miniature, behind `shardpipe demo`.

pictures  captioned pictures, drawn or taken from a folder, written as shards
clips     captioned clips of moving shapes
training  a tiny denoiser trained on two ranks, and resumed on one
"""
