"""A video's bytes go in. Its shape, or some of its frames fitted to a bucket, come out.

The format is taken from the bytes, never from the extension. A clip is one video member.

codec       the codec, which calls the rest
containers  MP4, Matroska and AVI: whether a file is whole, and how its tracks are shown
demux       the file opened with PyAV, and the packets of its tracks
ranged      those of a large member, read by range, and what the index keeps for that
tracks      the sound track, and the outline of a member with video or sound
clip        the video track: its packets, their times and its size
packets     which of those packets give a frame
timing      a clip's shape in the index, and which of its frames a row gets
frames      those frames, decoded with as few others as can be
colour      what makes a frame ordinary RGB: its matrix, and the mapping of HDR
fit         the frames scaled, made RGB, turned upright and cropped
animation   an animated image as a clip, through Pillow
"""
