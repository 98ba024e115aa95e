"""From bytes to tensors: a job's rows go in, a batch comes out. Nothing here knows of a plan.

job       what to make: rows of encoded members, and the recipe for them
table     the same rows as columns, which is how a manifest has them
fields    which members become which keys of a batch
geometry  the fitting rule: the size to scale to, and the crop
pixels    a picture's bytes to RGB
fit       a picture decoded, scaled, turned upright and cropped
masks     the same for masks, by nearest neighbour
values    every other kind of member
samples   one row read, decoded and fitted
seeding   the global generators, lent to a transform
transforms  the user's functions, run on a sample and on a batch
collate   samples to a batch
buffers   memory for batches, used again
maker     all of these in a row, on threads where order does not matter
tally     what was handed over and what was skipped, with the limit on that
"""
