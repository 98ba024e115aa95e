"""From loose pictures, or from a manifest, to new WebDataset shards with their own manifest.

sample    a sample to be packed, and a source as a list of them
keys      any file name to a safe and unique key
files     the files under a folder, found by names that were typed elsewhere
metadata  the rows of a metadata.jsonl or metadata.csv
labels    class numbers, from folders or from a column
columns   the caption column, and cells that are no caption or label
words     the words in a name, and those that datasets use for their parts
splits    folders that are splits, told from classes
formats   files that are not read, and the way out for each
layout    masks, labels and other files that a folder's names give away
contents  boxes in place of a caption, and members that a resize leaves behind
advice    the form of a line about any of these
folder    a folder as a source: pictures, the files beside them, classes and metadata
indexed   a manifest as a source
resizer    a sample's pictures fitted to their bucket, as a stream would fit them
shards    samples written to tars of a limited size, each indexed as it is closed
output    the output folder, where nothing gets its name until everything is written
pack      all of these in a row
"""
