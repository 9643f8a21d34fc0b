"""Stages that work on each item alone, and keep no state."""
