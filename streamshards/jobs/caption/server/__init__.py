"""Captions from servers that speak chat completions."""
