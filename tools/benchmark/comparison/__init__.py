"""shardpipe beside its peers, doing the same work on the same cores."""
