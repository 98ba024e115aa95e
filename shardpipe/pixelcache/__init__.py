"""The pixel cache keeps decoded images on a disk, so that each is decoded only once.

It wraps a pipeline, which gives the same batches with it as without. Only `stream.parts` imports
it, for a recipe with `Decode(cache=True)`.

keys      names the entries of each image, from the index alone
visits    what an entry holds of an image, and what one visit needs of that
executor  keeps read-ahead from fetching what has an entry, and remakes a batch if one is lost
maker     makes a row from its entries, or decodes it and writes them
mosaic    the same for the tiles of a `Mosaic`
entries   the files, and their share of the disk cache
"""
