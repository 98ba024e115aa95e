"""Which sample goes where. Shapes and a seed go in, sample numbers come out: NumPy alone, no I/O.

buckets     the target sizes, and the rule that picks one; `lengths` has buckets by length
population  the samples as a plan sees them: a shape and a nearest bucket each
train       the endless order: a segment for each epoch, and one more for each rescale
epochs      an epoch's visits, shuffled in blocks and interleaved from its sources
sequence    such a list of visits, kept small
segment     a sequence cut into batches for one batch size, in three steps:
  borders   moves the borders between buckets until each holds whole batches
  grid      lays the sequence over the slots of the global batch, and cuts it into spans
  span      deals a span's visits to its batches
packs       the `Packs` argument, and the packer
packed      the segments of packs, and their validation pass
fillers     the samples of padding rows
position    how much of the order has been handed over; `state` has it as a checkpoint's JSON
val         the order of a validation pass
store       the seam through which a large plan is kept for other ranks, and for a restart
draws       the random numbers under all of it

The training order is a stored format, since checkpoints point into it. Whatever changes it needs a
new `state.PLAN_VERSION`, with the old order kept beside the new.

# A worked example

Here are 24 images: 15 square ones (shape 0), 8 wide ones (shape 2), and sample 13, which is less
wide (shape 1). There is a square bucket 0 and a wide bucket 1. Blocks are 3 neighbours long, and
the global batch has 2 rows, or slots: one for each of two ranks.

>>> import numpy as np
>>> from shardpipe.plan.buckets import Buckets
>>> from shardpipe.plan.grid import Grid
>>> from shardpipe.plan.population import Population
>>> from shardpipe.plan.position import Position, StepSize
>>> from shardpipe.plan.sequence import Share
>>> from shardpipe.plan.train import TrainPlan
>>> def show(numbers):
...     print(*(f"{number:2}" for number in numbers))
>>> shape_of = np.array([0, 0, 2, 0, 0, 2, 0, 2, 0, 0, 0, 0, 2, 1, 0, 2, 0, 2, 0, 0, 2, 2, 0, 0])
>>> sizes = np.array([(100, 100), (100, 150), (100, 200)])
>>> population = Population.resized(shape_of, sizes, Buckets(["64x64", "128x64"]))
>>> shares = (Share("images", samples=24, quota=24, block=3, alone=True),)
>>> plan = TrainPlan(population, shares, seed=0, step_size=StepSize((2,)))
>>> epoch = plan.segment(Position(epoch=0))

1. The epoch's sequence is a shuffle of the blocks. The next epoch also cuts them elsewhere.

>>> show(epoch.sequence.at(np.arange(24)))
19 20 21 22 23  0 10 11 12  1  2  3 13 14 15 16 17 18  7  8  9  4  5  6

2. By the nearest ratio the buckets would hold 15 and 9, which are not whole batches. So the border
moves past sample 13, the closest to it, which joins the squares. Each visit then has its bucket.

>>> population.bucket_sizes.tolist(), plan.first_borders().sizes.tolist()
([15, 9], [16, 8])
>>> show(epoch.labels)
 0  1  1  0  0  0  0  0  1  0  1  0  0  0  1  0  1  0  1  0  0  0  1  0

3. The grid lays the sequence over the slots, a block for each slot in every round. That is a
visit's home. A rank thus reads whole blocks, and a batch's rows come from different ones.

>>> show(epoch.grid.homes(np.arange(24)))
 1  1  1  0  0  0  0  0  0  1  1  1  1  1  1  0  0  0  1  1  1  0  0  0

4. A real epoch is cut into spans of 128 blocks or more, and this one is a single span. The
timetable says which of each bucket's visits fall due in it: here, all. Those that do not fill a
batch would wait for a later span, and after the last get padding rows.

>>> epoch.timetable.due_in(0)  # [bucket, first, stop]
[[0, 0, 16], [1, 0, 8]]

5. Each bucket's visits are dealt back to their home slots, as far as those have room. Each slot's
pile is shuffled, and so is the order of the batches. A column is a step, and a line is a rank's.

>>> batches = [epoch.batch(step) for step in range(epoch.steps)]
>>> show(batch.bucket for batch in batches)
 0  1  0  0  0  0  1  0  1  0  1  0
>>> for slot in range(2):
...     show(batch.samples[slot] for batch in batches)
 4 12 23 11 22 18 17 16  5 10  7  0
 9 21  8 14 19  1  2  3 15  6 20 13

6. A checkpoint after five steps holds only "5@2". To go on with 4 rows a step, the plan works out
what those steps left, and runs 2 to 5 on that as a second segment. Its 14 samples need two padding
rows, which are shown in brackets.

>>> rescaled = TrainPlan(population, shares, seed=0, step_size=StepSize((4,)))
>>> position = Position(epoch=0, earlier=((5, StepSize((2,))),))
>>> for step in range(rescaled.steps(position)):
...     ((_, samples, valid),) = rescaled.whole_step(position, step)
...     print(*(n if is_valid else f"({n})" for n, is_valid in zip(samples, valid)))
2 15 13 17
0 3 1 10
5 20 16 7
(1) 18 (19) 6
"""
