"""Fields from files beside the shards."""
