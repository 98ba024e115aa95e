"""Which sample goes where. Shapes and a seed go in, sample numbers come out: NumPy alone, no I/O.

    buckets     the target sizes
    population  the samples as a plan sees them: a shape and a nearest bucket each
    borders     moves the borders between buckets until each holds whole global batches
    train       the order of an epoch: blocks, tapes, windows
    columns     deals one bucket's part of a window to the slots of the global batch
    val         the order of a validation pass
    state       a position in the training order, as JSON
    draws       the random numbers under all of it

The training order is a stored format, since checkpoints point into it. Whatever changes it needs a
new `state.PLAN_VERSION`, with the old order kept beside the new.
"""
