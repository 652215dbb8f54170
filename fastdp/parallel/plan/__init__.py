"""From a model to buckets, shards and memory."""
