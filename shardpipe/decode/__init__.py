"""A job's rows go in, a batch comes out. Nothing here knows of a plan, or starts a thread.

recipe      the arguments that say how: the fields, the crop and the transforms
settings    two of those: `Decode` and `Skip`
samples     one row read, and each member decoded by its codec
draft       a batch in the making: transforms, failures and their spares, then collation
transforms  the user's functions; `seeding` lends them the global generators
collate     samples to a batch; `columns` stacks or pads where a field asks for that
device      keeps the trainer's default device away from batches
"""
