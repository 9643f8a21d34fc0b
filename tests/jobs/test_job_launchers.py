import os
import subprocess
import sys

import pytest
from helpers import (
    PROGRAMS,
    ROOT,
    free_port,
    is_running,
    make_shards,
    rows_in,
    save,
    succeed,
    wait_until,
)

import streamshards as ss

SCRIPT = """
import captioners, streamshards as ss
ss.caption("data", "out", model=captioners.Gated(), batch_size=2, progress=False)
"""


@pytest.fixture
def as_element(tmp_path, monkeypatch):
    """Runs the job as a task of a Slurm array of four."""

    def run(element, spec, task=0, tasks=1):
        array = {"JOB_ID": 77, "TASK_ID": element, "TASK_MIN": 0, "TASK_MAX": 3, "TASK_COUNT": 4}
        variables = {f"ARRAY_{name}": value for name, value in array.items()}
        for name, value in {**variables, "PROCID": task, "NTASKS": tasks}.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        return ss.caption(spec, tmp_path / "out", model=lambda _, texts: texts, progress=False)

    return run


def test_an_array_element_captions_the_one_shard_that_it_is_given(paths, as_element):
    for element, path in enumerate(paths):
        assert [as_element(element, path, task, 2).done for task in (1, 0)] == [0, 1]
    assert as_element(3, paths[0]).already_done == 1


def test_array_elements_with_lists_of_their_own_are_told_so(paths, as_element, caplog):
    assert as_element(0, paths[:2]).done == 1
    assert "takes 1 of the 2 shards" in caplog.text
    assert as_element(3, paths[:2]).done == 0
    with pytest.raises(ss.ConfigError, match="different shards.*--rank 0 --world-size 1"):
        as_element(2, paths[2:])


@pytest.mark.parametrize(
    "program",
    [
        ["-m", "streamshards", "caption", "data", "--out=out", "--captioner=captioners:Gated"],
        ["--no-python", sys.executable, "-c", SCRIPT],
    ],
    ids=["command", "function"],
)
def test_no_torchrun_node_ends_before_the_other_is_done(tmp_path, program):
    make_shards(tmp_path / "data", [0, 2])
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    env = {**os.environ, "PYTHONPATH": str(PROGRAMS), "NOTES": str(tmp_path), "PAUSE": "1"}
    nodes = [
        subprocess.Popen([*launcher, f"--node-rank={node}", *program], cwd=tmp_path, env=env)
        for node in range(2)
    ]
    try:
        wait_until((tmp_path / "out/0.json").exists)
        (tmp_path / "go").touch()
        assert [node.wait() for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert (tmp_path / "ends").read_text().split() == ["2", "2"]


STAND_IN = """#!{python}
import os, sys, chat_server
class Handler(chat_server.ChatHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()
open("pid", "w").write(str(os.getpid()))
server = chat_server.ChatServer(port=int(sys.argv[sys.argv.index("--port") + 1]))
server.RequestHandlerClass = Handler
server.serve_forever()
"""


def test_the_slurm_script_starts_a_server_and_stops_it(paths, tmp_path):
    srun = '#!/bin/sh\nshift\nSLURM_LOCALID=0 SLURM_PROCID=1 SLURM_NTASKS=2 exec "$@"'
    command = f'#!/bin/sh\nexec {sys.executable} -m streamshards "$@"'
    vllm = STAND_IN.format(python=sys.executable)
    for name, text in {"srun": srun, "vllm": vllm, "streamshards": command}.items():
        os.chmod(save(tmp_path / "bin" / name, text.encode()), 0o755)
    env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "FIRST_PORT": str(free_port())}
    script = ["bash", ROOT / "tools/caption-served.sbatch", "m", "data", "--out", "out"]
    succeed([*script, "--prompt", "it's $HOME; {alt}"], env=env, cwd=tmp_path)
    assert rows_in(tmp_path / "out")["3-2"]["caption"].endswith("it's $HOME; 3-2")
    wait_until(lambda: not is_running(int((tmp_path / "pid").read_text())))
