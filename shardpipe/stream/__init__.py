"""The torch side: a source and arguments go in, this rank's batches come out.

topology   which rank this is, and of how many
selection  the samples of a manifest that a stream uses, and their rows
mix        several manifests as one source
checks     warnings about columns, from the index
step_size       batch sizes: read from the arguments, and checked against the data
schedule   a position gives this rank's job: the plan joined to the selection
feed       jobs started ahead, and finished in order
shards     how members reach those who decode them: from a local shard, or through `prefetch`
base       what the two streams share; `train` and `val` are the streams
guard      stops a stock DataLoader from replaying in silence
loader     a stream run ahead of its consumer, counting what it hands over
workers    the loader's processes; `serving` runs in them, and `lifeline` ties them to the trainer
transport  batches from a worker to its parent; `channel`, `slabs` and `tensors` serve it
means      per-sample values to means over all ranks
pinning    batches copied to page-locked memory
"""
