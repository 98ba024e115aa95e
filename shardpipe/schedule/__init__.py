"""A source and a position go in, this rank's job comes out. Nothing here opens a shard.

source       the planned source: a selection and the rule for its order
opening      a stream's `source`, as selections
layout       which members are read for which keys of a batch
precomputed  the same for a manifest of stored values
grouping     which samples may share a batch: a file for each rule
selection    the samples of a view that a stream uses; `mix` joins several
timeline     sources by the step at which each begins
checks       refuses fields that would not come right; `sparse` warns of many requests
batch_sizes  read from the arguments, and checked against the data
limits       refuses a plan that is too large for this machine
schedule     a position gives a job: the plan joined to the selection, for one rank
changing     the same over a timeline; `ledger` carries what has been given over a change
resuming     whether a saved state fits, and which rules its run began with
lookahead    plans the next window and epoch on a thread
job          one batch to be made; `rows` is the form of its samples
"""
