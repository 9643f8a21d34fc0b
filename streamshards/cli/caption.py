"""Rewrite the alt-text of each image into a fuller caption.

examples:
  streamshards caption 'data/{00000..09999}.tar' --out captions/
  streamshards caption data/ --prompt 'Improve this caption: {alt}' --limit 8
  streamshards caption data/ --out s3://bucket/captions --model Qwen/Qwen3-VL-8B-Instruct \\
      --server http://127.0.0.1:8000/v1 --concurrency 256 --retry-flagged 2
  streamshards caption videos/ --frames 8 --out captions/
  torchrun --nproc-per-node 8 -m streamshards caption data/ --out captions/

Kill it at any moment; the same command goes on where it stopped.
"""

import argparse
import inspect
import json
import os
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..core.errors import BadData, ConfigError, describe
from ..core.limits import DEFAULT_LIMITS
from ..distributed.torchrun import ending_together
from ..io.text import decode_text, parse_json, read_whole
from ..jobs.bounded_image import MAX_PIXELS
from ..jobs.caption.api import CaptionError, CaptionSummary, caption
from ..jobs.caption.local.huggingface import DEFAULT_MODEL
from ..jobs.caption.options import DTYPES, NAMES, ServerOptions
from ..jobs.caption.prompts import ALT_TOKENS
from . import common, job_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    job_arguments.add_input(parser)
    job_arguments.add_rows(parser, needs_out=False)
    number = common.positive
    add = parser.add_argument
    add("--limit", type=number, metavar="N", help="try N samples, print them and write nothing")
    add("--frames", type=number, metavar="N", help="caption a video from N frames, evenly spread")
    add("--all-images", action="store_true", default=None, help="a sample's pictures go together")
    add("--retry-flagged", type=int, metavar="N", help="up to N more tries for a flagged caption")

    add = parser.add_argument_group("prompts", "{alt} and {json.KEY} are filled in").add_argument
    add("--prompt", help="its text (default: asks for a fuller caption); --ask reads files")
    add("--field", help="the caption's name in the output (default: caption)")
    add("--ask", action="append", metavar="NAME=PROMPT", help="or NAME=@FILE; may be repeated")
    add("--plain-prompt", help="for images without alt-text")
    add(
        "--keep-alt-text", action="store_true", default=None, help="even if it is like IMG_2041.JPG"
    )
    add("--system", help="the system prompt")
    add("--alt-tokens", type=number, metavar="N", help=f"where text is cut (default: {ALT_TOKENS})")

    group = parser.add_argument_group("model")
    choose = group.add_mutually_exclusive_group().add_argument
    choose("--model", help=f"a name, a folder, or the server's model (default: {DEFAULT_MODEL})")
    choose("--captioner", metavar="MODULE:NAME", help="a function or class that makes your own")
    add = group.add_argument
    add("--max-pixels", type=int, metavar="N", help=f"a sample (default: {MAX_PIXELS}; 0: any)")
    add("--max-new-tokens", type=int, help="(default: 96, or 512 with a server)")
    add("--temperature", type=float, help="(default: 0, which is greedy)")
    add("--top-p", type=float, help="(default: 1)")
    add("--seed", type=int, help="(default: 0)")

    add = parser.add_argument_group("with a server").add_argument
    add("--server", action="append", metavar="URL", help="of chat completions; may be repeated")
    add(
        "--concurrency",
        type=number,
        metavar="N",
        help=f"in flight (default: {ServerOptions.concurrency})",
    )
    add("--api-key-env", metavar="NAME", help="holds the key (default: OPENAI_API_KEY)")
    add("--request", metavar="JSON", help="more fields for each request's body")
    add("--schema", metavar="FILE", help="a JSON Schema; replies are stored parsed")
    add("--request-timeout", type=float, metavar="SECONDS", help="(default: 600)")
    add("--server-wait", type=float, metavar="SECONDS", help="for a server to mend (default: 120)")

    add = parser.add_argument_group("with a local model").add_argument
    add("--batch-size", type=number, help="(default: 8)")
    add("--begin", metavar="TEXT", help="the start of each reply, which the model goes on from")
    add("--device", help="(default: this rank's GPU, else the CPU)")
    add("--device-map", metavar="MAP", help="such as auto, to spread a model over GPUs")
    add("--dtype", choices=DTYPES, help="(default: 16 bits on a GPU, float32 on the CPU)")
    add("--revision", help="a branch, tag or commit of the model")
    add("--trust-remote-code", action="store_true", default=None, help="run the model's own code")
    add("--split-images", action="store_true", default=None, help="tile images: finer, slower")


def run(options: argparse.Namespace) -> int:
    if options.out is None and options.limit is None:
        raise ConfigError("name the output folder with --out, or try a few samples with --limit")
    with ending_together():
        try:
            summary = caption(common.spec_of(options), options.out, **_arguments(options))
        except CaptionError as error:
            summary = error.summary
        return job_arguments.conclude(options, summary, list(_lines(summary, options)))


def _arguments(options: argparse.Namespace) -> dict[str, Any]:
    given = job_arguments.given(options, *NAMES)
    if options.captioner:
        given["model"] = _make_captioner(options.captioner)
    if options.ask:
        given["ask"] = _asks(options.ask)
    if options.request is not None:
        given["request"] = _json("--request", os.fsencode(options.request))
    if options.schema is not None:
        given["schema"] = _json("--schema", _text("--schema", options.schema).encode())
    if (options.device_map or "").startswith("{"):
        given["device_map"] = _json("--device-map", os.fsencode(options.device_map))
    return given | job_arguments.row_options(options)


def _lines(summary: CaptionSummary, options: argparse.Namespace) -> Iterator[str]:
    labels = {"__alt__": "alt-text", "__skipped__": "skipped"}
    for row in summary.tried:
        yield f"{row['__key__']} in {row['__url__']}"
        for name, value in row.items():
            if name in labels or not name.startswith("__"):
                text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
                yield f"  {labels.get(name, name)}: {text}"
    flags = ", ".join(f"{count} {flag}" for flag, count in summary.flags.items())
    flagged = f"; flagged: {flags}" if flags else ""
    if summary.junk_alt_text:
        flagged += f"; {summary.junk_alt_text} junk alt-texts left out"
    if options.limit:
        yield f"{summary.rows} tried, {summary.skipped} skipped{flagged}; nothing was written"
    else:
        yield job_arguments.summary_line(summary, "captions") + flagged


def _asks(entries: list[str]) -> dict[str, str]:
    asks = {}
    for entry in entries:
        name, _, prompt = entry.partition("=")
        if not prompt or name.split() != [name] or name in asks:
            raise ConfigError(
                f"--ask takes NAME=PROMPT, with a new name of one word each time, not {entry!r}"
            )
        asks[name] = _text("--ask", prompt[1:]).strip() if prompt.startswith("@") else prompt
    return asks


def _text(flag: str, path: str) -> str:
    try:
        with Path(path).expanduser().open("rb") as file:
            text = decode_text(read_whole(file, DEFAULT_LIMITS, "text_bytes"))
        if not text.strip():
            raise BadData("it is empty")
    except (OSError, BadData) as error:
        raise ConfigError(f"{flag} cannot read {path}: {describe(error)}") from None
    return text.replace("\r\n", "\n")


def _json(flag: str, data: bytes) -> Any:
    try:
        return parse_json(data, DEFAULT_LIMITS)
    except BadData as error:
        raise ConfigError(f"{flag}: {error}") from None


def _make_captioner(name: str) -> Any:
    sys.path.append(os.getcwd())
    try:
        make = pkgutil.resolve_name(name)
        inspect.signature(make).bind()
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise ConfigError(
            f"--captioner {name} must name a function or class of no arguments: {describe(error)}"
        ) from None
    return make()
