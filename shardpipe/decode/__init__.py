"""A job's rows go in, and a batch comes out. Nothing here knows of a plan, or starts a thread.

recipe      the arguments that say how: `Decode`, `Skip`, the fields, the crop and the transforms
ranges      which of its members are read by range
samples     one row read, and each member decoded by its codec, as its column's role says
columns     a whole job at once, where it has no image and no transform: arrays, text and documents
replay      a row loaded with a recorded crop, flip and frames, in place of its seed's
draft       a batch in the making: its good rows so far, and the spares for those that failed
transforms  the user's functions, with the global random generators seeded for each call
v2          torchvision's own types for what follows the image, around a transform of its kind
v2_points   keypoints that such a transform flips as it does pixels, and a frame of them
predictions `to_original`, the way back from a batch's pixels
collate     samples to a batch: stacked, padded, joined or listed
packed      under `Packs`, the check of each sample's length, and the keys of the packs
"""
