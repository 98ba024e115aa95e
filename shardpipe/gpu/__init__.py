"""`Decode(device=)`: JPEGs are decoded by nvImageCodec, and fitted a whole batch at a time.

It wraps a pipeline. Workers do all that they otherwise do, but leave ordinary JPEGs encoded, and a
thread of the trainer's process gives those to the device. So no worker starts CUDA, and every bad
sample is found where it always is. Only `stream.parts` imports this package.

jpeg      which JPEGs a device may have, without decoding them
codec     leaves those encoded, with the geometry that each is to get
orders    sorts a batch's JPEGs into calls that keep within the device's memory
resize    crop, flip, turn and resize, as two matrix products
decoder   carries out the orders, and compares the first results with the CPU's
pipeline  puts it together, and runs the `batch_transform` last
"""
