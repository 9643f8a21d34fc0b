"""Runs a user's `Operator`, and saves and restores it."""
