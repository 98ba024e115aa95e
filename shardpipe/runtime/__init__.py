"""Jobs go in, and batches come out in the same order, made ahead on threads or in processes.

jobs       where a pipeline's jobs come from, and the counts of what became of their rows
pipeline   the one way from jobs to batches, for `Loader`, a bare stream and `bucket_batches`
executors  chooses who makes the batches, by the pipeline's settings
maker      the `Executor` interface, and the executor that reads and decodes on threads
memory     what batches in progress take, and so how many may be under way
workers/   the executor that is a pool of processes, each with a maker
transfer   the executors that pin another's batches, or copy them to a device
"""
