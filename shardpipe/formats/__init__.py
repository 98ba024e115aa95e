"""Bytes go in, and tar entries, names and picture headers come out. Nothing here imports torch.

tar        walks the entries of a tar stream
names      a member's name: its key and extension, or litter
limits     the largest members, and `.gz`
records    the rows of a CSV or of JSON lines; `cells` gives a column's values their types
yolo       the lines of a YOLO label file
pictures/  a picture's header, and each format opened without its metadata
videos/    whether a clip is whole, and which way is up
"""
