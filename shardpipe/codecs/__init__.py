"""What each kind of member is: its bytes go in, its shape or its value comes out.

A new kind is one file here, with a subclass of `base.Codec`, and one line in `table.CODECS`.

base       what a codec must do, and may do
table      the codec of each extension
picture/   pictures, decoded and fitted to their bucket
array      npy; `archives` has the formats that hold several arrays
text       captions and labels
documents  JSON and MessagePack
tensors    decoded values to a column of a batch

These are in no table, since a field asks for them:

mask       a picture or an array whose values must stay intact
video/     clips: some of their frames, decoded and fitted
boxes      bounding boxes, from YOLO text or a document
custom     a user's function, or one part of a document, which `paths` finds
"""
