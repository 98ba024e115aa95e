"""Jobs whose members are far away go in; the same jobs come out, with their members in the spool.

gauge       whether local shards are far away too, as those on a network's disk are
planner     the policy, as pure functions: how far to look, what to read together, when to start
queue       the steps to come and their reads, in order; it applies the policy, and does no I/O
fetchers    the threads that read
buffer      where each fetched member waits, and how much memory is left
prefetcher  puts these together, in the rank's main process
"""
