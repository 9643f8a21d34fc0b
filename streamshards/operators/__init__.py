"""Stages that act on the stream as a whole, and have a position in it."""
