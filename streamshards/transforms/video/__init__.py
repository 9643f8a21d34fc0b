"""Clips from videos."""

from .decode import DecodeVideo

__all__ = ["DecodeVideo"]
