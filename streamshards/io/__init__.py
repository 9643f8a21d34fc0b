"""A URL to bytes, and bytes to a file."""
