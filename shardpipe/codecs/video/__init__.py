"""A video's bytes go in. Its shape, or some of its frames fitted to a bucket, come out.

The format is taken from the bytes, never from the extension. A clip is one video member.

codec       the codec, which calls the rest
containers  MP4, Matroska and AVI: whether a file is whole, and how its tracks are shown
clip        the file opened with PyAV: its track, its packets, their times and its size
packets     which of those packets give a frame
timing      a clip's shape in the index, and which of its frames a row gets
frames      those frames, decoded with as few others as can be
colour      what makes a frame ordinary RGB: its matrix, and the mapping of HDR
fit         the frames scaled, made RGB, turned upright and cropped
animation   an animated image as a clip, through Pillow
"""
