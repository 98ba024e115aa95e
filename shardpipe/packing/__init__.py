"""From loose pictures, or from a manifest, to new WebDataset shards with their own manifest.

sample    a sample to be packed, and a source as a list of them
keys      any file name to a safe and unique key
files     the files under a folder, found by names that were typed elsewhere
metadata  the rows of a metadata.jsonl or metadata.csv
labels    class numbers, from folders or from a column
folder    a folder as a source: pictures, the files beside them, classes and metadata
indexed   a manifest as a source
prefit    a sample's pictures fitted to their bucket, as a stream would fit them
shards    samples written to tars of a limited size, each indexed as it is closed
output    the output folder, where nothing gets its name until everything is written
pack      all of these in a row
"""
