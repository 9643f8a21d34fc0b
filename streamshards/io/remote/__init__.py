"""Bytes from servers, stores and commands."""
