"""Jobs whose members are far away go in; the same jobs come out, with their members in the spool.

shards      the way in: a stream's shards, which give it its reader and its jobs
jobs        a schedule's jobs, read ahead for as long as their shards are slow to reach
gauge       whether local shards are far away too, as those on a network's disk are
foresight   which parts of its large members a job will read
prefetcher  starts each read on a thread, and hands a job over once its members have come
queue       the steps to come and their reads, in order; it applies the policy, and does no I/O
planner     the policy, as pure functions: how far to look, what to read together, when to start
ranges      the long reads themselves, from disks and stores alike
spool       the memory in which fetched members wait, and the reader that finds them there
"""
