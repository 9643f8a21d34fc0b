"""Several augmented crops of each picture, from one decode."""
