"""Follows the tutorial, and holds what each step prints against what the page shows."""

import re
import runpy
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from helpers import ROOT, execute

PAGE = (ROOT / "docs/tutorial.md").read_text()


def test_each_step_prints_what_it_shows(cli, chat, capsys, monkeypatch):
    def run(line):
        program, *words = shlex.split(line)
        if program == "streamshards":  # a stub stands in for the model, which is slow
            served = ["--server", chat.url, "--model=m", "--quiet"]
            return cli(*words, *served * (words[0] == "caption"))
        if "crash" in words:
            result = execute([sys.executable, *words])
            return result.stdout + "Killed\n" * (result.returncode == -signal.SIGKILL)
        if program != "python":
            return subprocess.check_output(line, shell=True, text=True)
        monkeypatch.setattr(sys, "argv", words)
        runpy.run_path(words[0], run_name="__main__")
        return capsys.readouterr().out

    def shape(text):
        """Losses and sizes may differ between machines."""
        return re.sub(r"\d+\.\d+", "N", text)

    Path("examples").symlink_to(ROOT / "examples")
    for name, program in re.findall(r'^```python title="(.*?)"\n(.*?)^```', PAGE, re.M | re.S):
        Path(name).write_text(program)
    steps = re.findall(r"^\$ (.*)\n((?:[^$`].*\n)*)", PAGE, re.M)
    said = [(line, run(line), shown) for line, shown in steps]
    for line, output, shown in said:
        if line == "python train.py captions":
            assert output.count("step ") == shown.count("step ")
        else:
            assert shape(output) == shape(shown), line
    whole, killed, resumed, again = (output for line, output, _ in said if "train.py" in line)
    assert whole == killed.removesuffix("Killed\n") + resumed and again != whole
