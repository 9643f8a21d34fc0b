"""Draws docs/throughput.png from the last run of the throughput benchmark."""

import json

from matplotlib.figure import Figure

from .measuring import FOLDER

LABELS = {
    "tarfile_loop": "tarfile + Pillow",
    "webdataset": "webdataset",
    "spdl": "SPDL",
    "dali": "DALI (CPU)",
    "webdataset_tuned": "webdataset, tuned",
    "streamshards": "streamshards",
    "streamshards_fast": "streamshards, fast=True",
}


def measure() -> str:
    figures = json.loads((FOLDER / "throughput.json").read_text())
    chart = Figure(figsize=(9, 3.3), layout="constrained")
    colours = ["#1f6fb2" if name.startswith("streamshards") else "#a9b0b8" for name in LABELS]
    for axes, kind in zip(chart.subplots(1, 2, sharey=True), ("small", "web")):
        rates = [figures[kind]["samples/s"][name] for name in LABELS]
        axes.bar_label(
            axes.barh(list(LABELS.values()), rates, color=colours), fmt="%.0f", padding=3
        )
        axes.set(title=f"{kind} corpus", xlabel="samples/s", xlim=(0, 1.12 * max(rates)))
        axes.set_ylim(len(LABELS) - 0.4, -0.6)
        axes.spines[["top", "right"]].set_visible(False)
    chart.savefig("docs/throughput.png", dpi=110)
    return "docs/throughput.png"
