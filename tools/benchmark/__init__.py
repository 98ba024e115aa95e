"""The benchmarks, and the harness that they share. docs/internals/speed.md has their figures.

    cases/       the benchmarks themselves
    data         pictures -> tars
    workloads    the usual jobs: their samples, and a stream's arguments
    plain        what a user would write with tarfile, Pillow and NumPy
    gil_share    the share of CPU time under the GIL
    store        a web server that delays and counts requests
    launch       a command or a function in a fresh process, and a watch on its memory
    table        rows, measured in turns -> medians, ratios and Markdown
    comparison/  shardpipe beside its peers: the job, the check of its output, and the timing
    contenders/  one module for each library: (job, workers) -> endless batches
    internals    all that is used of shardpipe beyond its public names

A benchmark is a function in `cases/` that takes an empty folder and returns a `Table`. Its other
parameters become its options, and its module's docstring their help. One that is called `run` takes
its file's name. Name any other in `BENCHMARKS`, in `__main__`.

The shared modules do not import torch: pages shared with this process lower a child's PSS.
"""
