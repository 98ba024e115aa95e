"""What users hold: arguments go in, this rank's batches come out.

base      the arguments that the two streams share; `train` and `val` are the streams
cursor    a stream's position, and the loops that move it
runner    keeps a pipeline running at that position
loader    a runner with workers, and statistics
topology  which rank this is, and of how many
agreement ranks compare their seeds and data
guard     stops a stock DataLoader from replaying, or dropping a transform, in silence
means     per-sample values to means over all ranks
display   what a stream prints
"""
