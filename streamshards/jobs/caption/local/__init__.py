"""Captions from a model in this process."""
