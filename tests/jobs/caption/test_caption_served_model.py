"""A real model behind `transformers serve`, and its captions scored by a real model."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from helpers import encode, free_port, job_status, photo, rows_in, save, wait_until
from huggingface_hub import snapshot_download

import streamshards as ss
from streamshards.jobs.caption.local.huggingface import DEFAULT_MODEL


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The arguments for a server of the default model, with tiling off to make it quick."""
    folder = tmp_path_factory.mktemp("model")
    patterns = ["*.json", "*.txt", "model.safetensors"]
    for path in Path(snapshot_download(DEFAULT_MODEL, allow_patterns=patterns)).iterdir():
        if path.name == "preprocessor_config.json":
            config = json.loads(path.read_text()) | {"do_image_splitting": False}
            (folder / path.name).write_text(json.dumps(config))
        else:
            (folder / path.name).symlink_to(path)
    port, log = free_port(), folder / "log"
    command = [Path(sys.executable).with_name("transformers"), "serve", folder, "--device=cpu"]
    command += ["--dtype=float32", "--host=127.0.0.1", f"--port={port}"]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            wait_until(lambda: server.poll() is not None or f":{port}" in log.read_text(), 400)
            assert server.poll() is None, log.read_text()[-3000:]
            yield {"server": f"http://127.0.0.1:{port}/v1", "model": str(folder), "progress": False}
        finally:
            server.terminate()


@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="its server is another")
@pytest.mark.slow
def test_transformers_serve(served, tmp_path):
    cat = encode(photo("chelsea"))
    members = [("cat.jpg", cat), ("cat.txt", b"my <image> pet<end_of_utterance>")]
    shard = save(tmp_path / "x.tar", [*members, ("half.jpg", cat[: len(cat) // 2])])
    prompt = "Its alt-text is {alt}. Describe the animal in detail."
    summary = ss.caption(shard, tmp_path / "out", prompt=prompt, max_new_tokens=16, **served)
    (row,) = rows_in(tmp_path / "out").values()
    assert "cat" in row["caption"].lower() and row["caption_flags"] == ["cut"]
    assert summary.skipped == 1
    with pytest.raises(ss.StreamShardsError, match="Unexpected fields.*no_such_field"):
        ss.caption(shard, tmp_path / "wrong", request={"no_such_field": 1}, **served)
    with pytest.raises(ss.StreamShardsError, match="another/model"):
        ss.caption(shard, tmp_path / "other", **served | {"model": "another/model"})
    assert job_status(tmp_path / "wrong")["done"] == job_status(tmp_path / "other")["done"] == 0


def test_scores_tell_a_fitting_text_from_another(tmp_path, cli):
    alts = {"chelsea": b"IMG_0412", "coffee": b""}
    members = [[(f"{n}.jpg", encode(photo(n))), (f"{n}.txt", alt)] for n, alt in alts.items()]
    save(tmp_path / "data/0.tar", [*members[0], *members[1]])
    save(tmp_path / "data/1.tar", members[0])
    ss.caption("data/0.tar", "captions", model=lambda *_: ["a tabby cat"] * 2, field="text")
    assert "no " in cli("score", "data", "--captions=captions", "--out=scores", code=1)
    scores = rows_in(tmp_path / "scores")
    assert scores["chelsea"]["text_score"] > scores["chelsea"]["alt_score"] + 0.03
    assert scores["chelsea"]["text_score"] > scores["coffee"]["text_score"] + 0.05
    assert scores["coffee"]["alt_score"] is None
    status = job_status("scores")
    assert "1.json for this shard" in status["failed"]["1"]["reason"]
    assert len(status["settings"]["revision"]) == 40
    assert ss.score("data/0.tar", "scores", captions="captions").already_done == 1
    edited = {key: {"text": "a cup of espresso"} for key in alts}
    save(tmp_path / "captions/0.json", json.dumps(edited).encode())
    assert ss.score("data/0.tar", "scores", captions="captions").done == 1
    assert rows_in(tmp_path / "scores")["coffee"]["text_score"] > scores["coffee"]["text_score"]
