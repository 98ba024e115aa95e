"""An image's bytes go in. Its size, or its pixels fitted to a bucket, come out.

The format is taken from the bytes, never from the extension.

codec   the two codecs, which call the rest
header  the table of formats, and how the smaller ones are opened: GIF, WebP, AVIF, PPM and BMP
jpeg, png, tiff  the formats that need a file each
common  what any header says, the pixel limit, and why a header is refused
pixels  the bytes decoded to RGB, as stored
colour  bit depths and colour profiles
fit     the pixels scaled, turned upright and cropped
"""
