"""A job's rows go in, a batch comes out. Nothing here knows of a plan, or starts a thread.

recipe      the arguments that say how: the fields, the crop and the transforms
settings    two of those: `Decode` and `Skip`
samples     one row read, and each member decoded by its codec
encoded     the same beside precomputed values, with the crop, flip and frames that were encoded
cached      the same, with its pictures from the pixel cache; `cache_keys` names its entries
draft       a batch in the making: transforms, failures and their spares, then collation
transforms  the user's functions; `seeding` lends them the global generators
collate     samples to a batch; `columns` stacks or pads where a field asks for that
device      reads a `device` argument, and keeps the trainer's default one away from batches
"""
