"""Turns one large table into a side file for each shard."""
