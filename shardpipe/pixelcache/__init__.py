"""The pixel cache keeps decoded pictures on a disk, so that each is decoded only once."""
