"""Rows of JSON and CSV files."""
