"""Which commit of a model a job uses."""

import os
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from ..core.errors import ConfigError, describe


def resolve_revision(model: str, revision: str | None, stored: dict[str, Any] | None) -> str | None:
    """A folder goes on with the commit that it began with, unless another is asked for."""
    if os.path.isdir(model):
        if revision is not None:
            raise ConfigError(f"{model} is a folder, so it has no revision")
        return None
    if revision is None and stored and stored.get("model") == model and stored.get("revision"):
        return str(stored["revision"])
    try:
        # The Hub's cache keeps each file in a folder that is named for its commit.
        return Path(hf_hub_download(model, "config.json", revision=revision)).parent.name
    except Exception as error:
        at = f" at revision {revision!r}" if revision else ""
        raise ConfigError(f"{model!r} does not load{at}: {describe(error)}") from error
