"""Real training jobs, killed and resumed."""

import json

import pytest
import torch
from helpers import PROGRAMS, all_keys, execute, make_shards, succeed, torchrun

import streamshards as ss

SIZES, BAD = [21, 3, 0, 14, 30, 8, 11], {"0-4", "4-0", "4-29", "6-5"}


@pytest.mark.parametrize(
    ("framework", "before", "after"),
    [
        ("ddp", 3, 2),
        pytest.param("lightning", 2, 3, marks=pytest.mark.slow),
        pytest.param("trainer", 3, 2, marks=pytest.mark.slow),
        ("accelerate", 2, 3),
    ],
)
def test_committed_steps_cover_the_epoch_exactly_once(framework, before, after, tmp_path):
    make_shards(tmp_path / "data", SIZES, BAD)
    job = PROGRAMS / "train.py", framework, tmp_path / "data", tmp_path
    killed = execute(torchrun(before, *job, "first"), env={"KILL_AT": "8"})
    assert "SIGKILL" in killed.stderr, killed.stderr[-4000:]
    succeed(torchrun(after, *job, "second"))

    def logged(name):
        return [
            list(map(json.loads, log.read_text().splitlines()))
            for log in tmp_path.glob(f"log.{name}.*")
        ]

    first, second = logged("first"), logged("second")
    assert [steps[-1][0] for steps in first] == [8] * before
    assert [steps[0][0] for steps in second] == [7] * after
    assert len({len(steps) for steps in second}) == 1
    committed = [step for steps in first for step in steps[:6]] + [
        s for steps in second for s in steps
    ]
    assert sorted(key for _, batch in committed for key in batch) == sorted(
        {*all_keys(SIZES)} - BAD
    )


def fit_with_lightning(pipeline, savers=(), checkpoint=None, limit=None):
    """The epoch and the keys of each step of three epochs."""
    import lightning

    from streamshards.adapters.lightning import Feed

    seen = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            seen.append((self.current_epoch, batch["__key__"]))
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    feed = Feed(pipeline)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": bool(savers)}
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=3,
        limit_train_batches=limit,
        callbacks=[feed, *savers],
        **quiet,
    )
    trainer.fit(Module(), feed, ckpt_path=checkpoint)
    return seen


def every_step_and_epoch(folder):
    from lightning.pytorch.callbacks import ModelCheckpoint

    kinds = "every_n_train_steps", "every_n_epochs"
    return [ModelCheckpoint(folder / kind, "{step}", save_top_k=-1, **{kind: 1}) for kind in kinds]


@pytest.mark.parametrize("limit", [None, 2])
def test_lightning_resumes_from_every_checkpoint(limit, paths, tmp_path):
    pipeline = ss.shards(paths).shuffle(4).batch(6)
    whole = fit_with_lightning(pipeline, every_step_and_epoch(tmp_path), limit=limit)
    assert len({str(batch) for _, batch in whole}) == len(whole) == 3 * (limit or 3)
    checkpoints = list(tmp_path.glob("every*/*.ckpt"))
    assert len(checkpoints) == len(whole) + 3
    for path in checkpoints:
        step = int(path.stem.removeprefix("step="))
        assert fit_with_lightning(pipeline, [], path, limit) == whole[step:], path


def test_lightning_runs_compose_and_resumes_it_only_between_epochs(paths, tmp_path):
    shuffled = ss.shards(paths).shuffle(4)
    pipeline = shuffled.compose(iter).batch(6)
    whole = fit_with_lightning(pipeline, every_step_and_epoch(tmp_path))
    assert whole == fit_with_lightning(shuffled.batch(6))
    assert fit_with_lightning(pipeline, [], tmp_path / "every_n_epochs/step=3.ckpt") == whole[3:]
    with pytest.raises(ss.StateError, match="compose"):
        fit_with_lightning(pipeline, [], tmp_path / "every_n_train_steps/step=4.ckpt")


@pytest.mark.parametrize("lanes", [None, 2])
def test_the_trainer_resumes_from_every_checkpoint(lanes, paths, tmp_path):
    import transformers

    from streamshards.adapters.trainer import Trainer

    def labelled(batch):
        return {**batch, "labels": batch["input_ids"]}

    chain = ss.shards(paths).shuffle(4).alt_text().tokenize("bytes", length=4)
    chain = chain.keep("input_ids").batch(5).map(labelled)

    def train(folder, checkpoint=None):
        seen = []

        class Watching(Trainer):
            def compute_loss(self, model, inputs, **options):
                seen.append(inputs["__key__"])
                return super().compute_loss(model, inputs, **options)

        config = transformers.GPT2Config(vocab_size=256, n_layer=1, n_head=1, n_embd=4)
        args = transformers.TrainingArguments(
            tmp_path / folder,
            max_steps=5,
            save_steps=1,
            gradient_accumulation_steps=2,
            use_cpu=True,
        )
        Watching(
            transformers.GPT2LMHeadModel(config), args, loader=chain.loader(lanes=lanes)
        ).train(checkpoint)
        return seen

    whole = train("whole")
    assert len(whole) == 10
    for step in range(1, 5):
        assert train("again", str(tmp_path / f"whole/checkpoint-{step}")) == whole[2 * step :]


@pytest.mark.parametrize("task", ["tokens", "classes"])
def test_padding_adds_nothing_to_the_trainers_loss(task, tmp_path):
    import transformers

    from streamshards.adapters.trainer import Trainer

    rows = [{"input_ids": torch.tensor([n, 2 * n, 7])} for n in range(3)]
    rows = [
        {**row, "labels": row["input_ids"] if task == "tokens" else n % 2}
        for n, row in enumerate(rows)
    ]
    kind = (
        transformers.GPT2LMHeadModel
        if task == "tokens"
        else transformers.GPT2ForSequenceClassification
    )
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
    config = transformers.GPT2Config(
        vocab_size=9, n_layer=1, n_head=1, n_embd=4, pad_token_id=8, **no_dropout
    )

    def weights_after(pipeline, even):
        torch.manual_seed(0)
        model = kind(config)
        args = transformers.TrainingArguments(
            tmp_path, max_steps=1, use_cpu=True, optim="sgd", learning_rate=1, save_strategy="no"
        )
        if pipeline:
            Trainer(model, args, loader=pipeline.loader(even=even)).train()
        return torch.cat([each.flatten() for each in model.parameters()])

    batches = ss.samples(rows).batch(4)
    assert torch.allclose(weights_after(batches, "pad"), weights_after(batches, "off"), atol=1e-6)
    filler = batches.map(lambda batch: {**batch, "__valid__": batch["__valid__"] & False})
    assert weights_after(filler, "off").equal(weights_after(None, "off"))
    assert not weights_after(batches, "off").equal(weights_after(None, "off"))


def test_lightning_accumulates_whole_global_batches_after_a_change_of_world_size(paths, tmp_path):
    import lightning

    from streamshards.adapters.lightning import Feed

    def updates(checkpoint=None):
        found = [[]]

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.ones(1))

            def training_step(self, batch):
                found[-1].append(batch["__key__"])
                return self.weight.sum()

            def on_before_optimizer_step(self, optimizer):
                found.append([])

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        feed = Feed(ss.shards(paths).shuffle(4).batch(2), lanes=2)
        callbacks = [feed, every_step_and_epoch(tmp_path)[0]]
        options = {"logger": False, "enable_progress_bar": False, "accumulate_grad_batches": 2}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, callbacks=callbacks, **options)
        trainer.fit(Module(), feed, ckpt_path=checkpoint)
        return found[:-1]

    whole = updates()
    assert {len(batches) for batches in whole} == {2}
    # As two ranks would have saved it: each has one lane, and has counted half of the batches.
    saved = torch.load(tmp_path / "every_n_train_steps/step=1.ckpt")
    saved["callbacks"]["Feed"]["ranks"] = saved["callbacks"]["Feed"]["ranks"][0]["lanes"]
    counts = saved["loops"]["fit_loop"]["epoch_loop.batch_progress"]["current"]
    counts.update({name: count - 1 for name, count in counts.items()})
    torch.save(saved, tmp_path / "two.ckpt")
    assert updates(tmp_path / "two.ckpt") == whole[1:]
