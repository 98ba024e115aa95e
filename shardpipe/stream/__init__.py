"""What users hold: arguments go in, and this rank's batches come out.

base      the arguments that the two streams share; `train` and `val` are the streams
parts     the one way from those arguments to a selection, a recipe, shards and a pipeline
topology  which rank this is, of how many, and whether all have the same seed and data
cursor    a stream's position, and the loops that move it
runner    keeps a pipeline running at that position
defaults  how many workers a loader starts unasked, and the memory that they may take
loader    a runner with workers
stats     where its time has gone, and the setting that would help
guard     stops a stock DataLoader from replaying, splitting or batching again in silence
means     averages per-sample values over all ranks
"""
