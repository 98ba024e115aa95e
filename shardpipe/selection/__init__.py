"""A source goes in, and the samples that a stream uses come out, with their members and buckets."""
