"""Joins samples into batches and packed rows."""
