"""The sample cache."""
