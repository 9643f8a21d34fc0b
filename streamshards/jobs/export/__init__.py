"""Writes what a pipeline gives as new tars, a table or loose files."""
