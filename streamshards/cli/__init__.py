"""The `streamshards` command."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Sequence

from ..core.errors import ConfigError, StreamShardsError
from ..version import __version__
from . import (
    align,
    bench,
    caption,
    dedup,
    export,
    get,
    index,
    inspect,
    pack,
    preview,
    score,
    status,
    verify,
)
from .common import FAULTS, USAGE, say

_COMMANDS = (
    caption,
    score,
    status,
    preview,
    align,
    dedup,
    export,
    inspect,
    verify,
    index,
    get,
    pack,
    bench,
)
_EXIT_CODES = "exit codes: 0 all well, 1 faults in the data or the run, 2 wrong use, 128+n signal n"


class _Stopped(KeyboardInterrupt):
    """SIGTERM, which unwinds as Ctrl-C does."""


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="streamshards", description="Caption, check and make tar shards.", epilog=_EXIT_CODES
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMANDS:
        summary, _, examples = (module.__doc__ or "").partition("\n\n")
        command = commands.add_parser(
            module.__name__.rpartition(".")[2],
            help=summary,
            description=summary,
            epilog=f"{examples}\n{_EXIT_CODES}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    logging.basicConfig(format="%(message)s")
    level = (log := logging.getLogger("streamshards")).level  # some commands silence it
    before = signal.signal(signal.SIGTERM, _stop)
    try:
        return int(options.run(options))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (StreamShardsError, OSError) as error:
        say(*f"streamshards: {error}".split("\n"), file=sys.stderr)
        return USAGE if isinstance(error, ConfigError) else FAULTS
    except KeyboardInterrupt as stop:
        say("streamshards: stopped; finished work is kept", file=sys.stderr)
        return 128 + (signal.SIGTERM if isinstance(stop, _Stopped) else signal.SIGINT)
    finally:
        log.setLevel(level)
        signal.signal(signal.SIGTERM, before)


def _stop(*_: object) -> None:
    raise _Stopped
