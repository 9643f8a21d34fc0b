"""Jobs that write one output a shard, and can be killed and run again."""
