"""Runs the stages without state, in threads or in processes."""
