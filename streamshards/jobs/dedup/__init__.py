"""Finds the pictures that are copies of others."""
