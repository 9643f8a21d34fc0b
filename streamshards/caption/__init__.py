"""Captioning as a job that can be killed and run again."""

from .captioner import Captioner
from .job import CaptionError, caption
from .prefix import PrefixCaptioner

__all__ = ["CaptionError", "Captioner", "PrefixCaptioner", "caption"]
