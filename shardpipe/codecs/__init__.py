"""What each kind of member is: its bytes go in, and its shape or its value comes out.

A new kind is one file here, with a subclass of `base.Codec`, and one line in `table.CODECS`.

table      the codec of each extension
base       what a codec must do, and may do
picture/   images, decoded and fitted to their bucket
video/     videos: some of their frames, decoded and fitted
arrays     npy, npz, safetensors and tenbin
documents  text, labels, JSON and MessagePack; a path into a document; a user's own decoder
tensors    decoded values to a column of a batch

These have no extension of their own. A field wraps them around the codec of one:

raster/    an image or an array of any type and channels, resampled or cut into patches
mask       an image or an array whose values must stay intact
boxes      bounding boxes and their extras, from a document or from YOLO text
yolo       that text, read and written
outlines   an object's polygons or run-length mask, read, written and drawn
objects    boxes and extras moved into their row, and joined with those of other tiles
"""
