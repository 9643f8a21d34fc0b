"""Rows of JSON files."""
