"""Speech recognition with CTC, in batches that hold at most 30 s of sound, padding included.

python examples/speech.py [SHARDS]
"""

import argparse
import itertools

import torch
from torch import nn

import streamshards as ss

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?", help="shards with a sound file and a .txt for each sample")
parser.add_argument("--steps", type=int, default=400)
args = parser.parse_args()

RATE, HOP = 16_000, 320
if args.data is None:
    import made_up

    args.data = made_up.shards(made_up.speech)


def length(sample: dict) -> int:
    return sample["audio"].shape[-1]


pipeline = (
    ss.shards(args.data)
    .shuffle(5000)
    .repeat()
    .decode_audio(RATE)
    .filter(lambda sample: length(sample) <= 30 * RATE, name="too long")
    .alt_text()
    .tokenize("bytes", length=400, side="right", pad="longest")
    # Sounds of about one length share a batch, so that little of it is padding.
    .batch(30 * RATE, by=lambda s: length(s) // RATE, cost=length, budget="padded", pad=["audio"])
    .to("auto")
)

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Conv1d(257, 128, 5, padding=2), nn.GELU(), nn.Conv1d(128, 256, 1))
optimizer = torch.optim.AdamW(model.to(device).parameters(), 2e-3)
window = torch.hann_window(512, device=device)
with pipeline.loader(seed=0) as loader:
    for step, batch in enumerate(itertools.islice(loader, args.steps), 1):
        sound = batch["audio"][:, 0]
        spectra = torch.stft(sound, 512, HOP, window=window, return_complex=True).abs().log1p()
        guesses = model(spectra).permute(2, 0, 1).log_softmax(-1)
        lengths = batch["audio_mask"].sum(1) // HOP, batch["attention_mask"].sum(1)
        loss = nn.functional.ctc_loss(guesses, batch["input_ids"], *lengths, zero_infinity=True)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0 or step == args.steps:
            print(f"step {step}: loss {loss:.4f} on {sound.numel() / RATE:.1f} s")
