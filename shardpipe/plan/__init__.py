"""Which sample goes where. Shapes and a seed go in, sample numbers come out: NumPy alone, no I/O.

What is planned:
buckets     the target sizes, and the rule that picks one
lengths     the edges of buckets by length, and the remainders that move up
presets     the usual sets of sizes
population  the samples as a plan sees them: a shape and a nearest bucket each
subset      the numbers of the samples that a view or a limit leaves, kept small

The training order, from the whole down to a row:
train       the endless order: a segment for each epoch, and one more for each rescale
epochs      an epoch's visits, interleaved from its sources
cycles      one source's visits: a new shuffle of its blocks, again and again
repeats     how often each sample is visited in a cycle
sequence    a list of visits, as runs of neighbours
segment     a sequence cut into windows and batches, for one step size. It uses the next eight.
borders     moves the borders between buckets until each holds whole batches
labels      the bucket of every visit, deflated
grid        lays a sequence over the slots of a step, and cuts it into windows
timetable   the window in which each batch falls due
finder      where a bucket's visits are in the sequence
window      deals a window's visits to its batches
slots       deals one bucket's visits to the slots
apart       keeps a repeated sample's visits in different batches
fillers     the samples of filler rows, distinct within a step
position    how much of the order has been handed over
progress    that as text
state       and as the JSON of a checkpoint

Beside it, and under it:
val         the order of a validation pass
footprint   the memory that a plan will take
memo        keeps the segment and the window in use
rare        lists what is in rare buckets, so that nothing has to search for it
counting    counts and numbers the items of groups
draws       the random numbers under all of it

The training order is a stored format, since checkpoints point into it. Whatever changes it needs a
new `state.PLAN_VERSION`, with the old order kept beside the new. docs/order.md explains it.
"""
