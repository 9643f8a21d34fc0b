"""Clips from videos."""
