"""A URL to bytes."""
