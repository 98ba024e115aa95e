"""Programs for working on shardpipe. They are not part of the installed package."""
