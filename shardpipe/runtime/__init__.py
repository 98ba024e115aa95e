"""Jobs go in, batches come out in the same order, made ahead on threads or in processes.

pipeline    the one way from jobs to batches, for `Loader`, a bare stream and `bucket_batches`
jobs        where a pipeline's jobs come from; `shards` gives those of a stream
prefetched  those jobs, read ahead in long ranges from a store or a slow disk
pixel_cache opens the cache of decoded pictures; `unfetched` keeps those from being fetched
executors   who makes the batches, by the pipeline's settings
maker       reads and decodes on threads, in the trainer's process or in a worker's
bulk        keeps batches of large, undecoded members away from the workers
workers/    the worker processes, and how batches come back from them
buffers     memory for batches, used again
pinning     batches copied to page-locked memory
on_device   keeps one batch on its way to a device; `transfer` copies it there
counters    what was handed over and what was skipped, with the limit on that
"""
