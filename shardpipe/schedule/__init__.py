"""Selected samples and a position go in, this rank's job comes out. Nothing here opens a shard.

source       the selected samples with the rule for their order, for training or validation
batch_sizes  read from the arguments, and checked against the data
memory       refuses a plan that is too large for this machine
schedule     a position gives a job: the plan joined to the selection, for one rank
timeline     the same over a timeline's entries
ledger       carries over a timeline's change what the run has given of each sample
resuming     whether a saved state fits, and which rules its run began with
"""
