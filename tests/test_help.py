"""What `help()` shows: each public name tells its arguments, and has an example that runs."""

import doctest
import inspect
import itertools
import json
import pickle
import pkgutil
import re
import typing
from pathlib import Path

import pytest
import torch
from helpers import RED, ROOT, encode, flat, make_video, save

import streamshards as ss
from streamshards.adapters.accelerate import Resumable
from streamshards.adapters.lightning import Feed
from streamshards.adapters.trainer import Trainer

NAMES = {name: getattr(ss, name) for name in ss.__all__ if name != "testing"}
NAMES |= {name: getattr(ss.testing, name) for name in ("check_resume", "check_packing")}
NAMES |= {each.__name__: each for each in (Feed, Resumable, Trainer)}
METHODS = {
    f"{owner.__name__}.{name}": method
    for owner in (ss.Pipeline, ss.Loader, ss.Source, ss.Operator, ss.Captioner)
    for name, method in vars(owner).items()
    if name[0] != "_" and callable(method)
}
ERRORS = {x for x, each in NAMES.items() if inspect.isclass(each) and issubclass(each, Exception)}
# Users are given these, and never make one.
GIVEN = {"Pipeline", "Loader", "Summary", *ERRORS}
# The example of such a method is that of its class.
WITH_EXAMPLES = {x: y for x, y in METHODS.items() if x.startswith(("Pipeline", "Loader"))}
WITH_EXAMPLES |= {x: y for x, y in NAMES.items() if x not in (*ERRORS, "Summary")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """What the examples read."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("help"))
        patch.syspath_prepend(ROOT / "examples")
        import made_up

        made_up.shards(count=8, folder="data")
        made_up.shards(made_up.conversation, 3, folder="chats")
        made_up.shards(made_up.speech, 1, folder="speech")
        ss.write([{"__key__": "a", "mp4": make_video(folder / "a.mp4", 10)}], "videos")
        save(Path("photos/cat.jpg"), encode(flat(RED)))
        save(Path("rows.jsonl"), b'{"id": "a", "image": "photos/cat.jpg"}')
    return folder


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_its_example_runs(name, folder, monkeypatch):
    from transformers import LlamaConfig, LlamaForCausalLM

    monkeypatch.chdir(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_attention_heads=1, **sizes))
    known = {"ss": ss, "torch": torch, "itertools": itertools, "json": json, "llama": llama}
    text = inspect.getdoc(WITH_EXAMPLES[name])
    example = doctest.DocTestParser().get_doctest(text, known, name, None, 0)
    failed, tried = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert tried and not failed


def test_each_argument_is_told_of():
    for name, each in (NAMES | METHODS).items():
        text = inspect.getdoc(each)
        told = re.findall(r"^    \**(\w+): ", text.partition("Args:")[2].split("\n\n")[0], re.M)
        if name not in (*GIVEN, "Captioner"):
            assert {*told, "self"} == {*inspect.signature(each).parameters, "self"}, name
        assert "docs/" not in text


def test_choices_are_literal_types():
    for function, argument, choice in [
        (ss.Pipeline.loader, "on_error", "skip-shards"),
        (ss.Pipeline.decode_image, "crop", "fit"),
        (ss.shards, "split", "last-dot"),
        (ss.export, "format", "imagefolder"),
        (ss.caption, "engine", "ray"),
    ]:
        assert choice in typing.get_args(typing.get_type_hints(function)[argument])


def test_every_error_is_exported():
    def below(kind):
        return {kind.__name__}.union(*map(below, kind.__subclasses__()))

    for module in pkgutil.walk_packages(ss.__path__, "streamshards."):
        if not module.name.endswith("__main__"):
            __import__(module.name)
    assert below(ss.StreamShardsError) == ERRORS


def test_a_name_of_webdataset_names_ours():
    pipeline = ss.samples([1])
    for owner, theirs, ours in [
        (pipeline, "batched", r"pipeline\.batch"),
        (pipeline.loader(), "with_epoch", "epoch_samples"),
        (ss, "WebDataset", r"ss\.shards"),
        (pipeline, "nonsense", "has no attribute 'nonsense'$"),
    ]:
        with pytest.raises(AttributeError, match=ours):
            getattr(owner, theirs)
    assert list(pickle.loads(pickle.dumps(pipeline))) == [1]
