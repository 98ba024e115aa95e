"""shardpipe beside its peers, doing the same work on the same cores.

    data        folders of JPEGs -> shards, and the index that each contender asks for
    contenders  one module for each library: (job, workers) -> endless batches
    child       one contender in a process of its own: checked, tried or timed
    launch      starts such a process, and watches its memory from outside
    loading     the trial of worker counts, then rounds in which the contenders take turns
    indexing    the same for `shardpipe index` and `energon prepare`
    report      figures -> Markdown

Only the children import torch: pages shared with this process would lower their PSS.
"""
