"""Which sample goes where. Shapes and a seed go in, sample numbers come out: NumPy alone, no I/O.

buckets     the target sizes, and the rule that picks one; `presets` has the usual sets
population  the samples as a plan sees them: a shape and a nearest bucket each
sequence    an epoch's visits to samples, as shuffled runs of neighbours
borders     moves the borders between buckets until each holds whole batches
labels      the bucket of every visit, deflated
segment         a sequence cut into windows and batches, for one batch size
window      deals a window's visits to rows and slots; `columns` does so for one bucket
train       the endless order: a segment for each epoch, and one more for each rescale
fillers     the samples of filler rows, distinct within a step
recent      keeps the segment and window in use, and works out the next on a thread
val         the order of a validation pass
state       a position in the training order, as JSON
draws       the random numbers under all of it

The training order is a stored format, since checkpoints point into it. Whatever changes it needs a
new `state.PLAN_VERSION`, with the old order kept beside the new. docs/order.md explains it.
"""
