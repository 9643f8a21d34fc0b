"""Ends a job's ranks together under torchrun."""

import contextlib
import datetime
import os
import time

import torch

from .ranks import variable


def finish_with_peers(failed: bool) -> None:
    """torchrun kills all ranks when one exits with an error, so that one waits for the rest."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return
    key = f"streamshards/captioned/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    with contextlib.suppress(RuntimeError):  # the store goes when its machine is done
        store = torch.distributed.TCPStore(  # type: ignore[attr-defined]
            os.environ["MASTER_ADDR"],
            variable("MASTER_PORT", 0),
            timeout=datetime.timedelta(seconds=10),
        )
        finished = store.add(key, 1)
        while failed and finished < variable("WORLD_SIZE", 1):
            time.sleep(0.5)
            finished = store.add(key, 0)
