"""Packed and padded batches must give the logits and the loss of their samples alone."""

import json
import signal
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from chat_models import PICTURES, SMOL_VLM, conversations, model, processor
from helpers import ROOT, free_port, run, succeed
from test_docs import blocks

import streamshards as ss
from streamshards.adapters.trainer import Trainer

pytestmark = pytest.mark.skipif(transformers.__version__ < "5", reason="the configs are those of 5")
PACKING = ["llama", "llava", "smolvlm", "gemma3", "internvl"]
PACKING += ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "glm4v"]


def chats(family, count=7):
    own = processor(family)
    rows = conversations(count, (0, 1, 3) if hasattr(own, "image_processor") else (0,))
    return ss.samples(rows).decode_images().chat(own, length=300)


def loss_alone(network, family, count=7):
    """From the processor's tensors as they are, with nothing of `model_inputs`."""
    total = labels = 0
    for sample in run(chats(family, count), workers=0):
        inputs = {
            name: value[None] if value.dim() == 1 else value
            for name, value in sample.items()
            if torch.is_tensor(value)
        }
        some = (sample["labels"] != -100).sum()
        total, labels = total + network(**inputs).loss * some, labels + some
    return pytest.approx((total / labels).item(), abs=2e-5)


def loss_of(network, batch):
    return network(**ss.model_inputs(network, batch)).loss.item()


@pytest.mark.parametrize("family", PACKING)
def test_packed_and_padded_batches_have_the_loss_of_their_samples(family):
    network = model(family)
    expected = loss_alone(network, family)
    (packed,) = run(chats(family).pack(300).batch(5), even="pad")
    (padded,) = run(chats(family).batch(9), even="pad", processes=int(family == "gemma3"))
    assert packed["segment_ids"].max() > 1 and not packed["__valid__"].all()
    ss.testing.check_packing(network, packed)
    assert loss_of(network, packed) == expected and loss_of(network, padded) == expected
    for batch in (packed, padded):
        assert loss_of(network, batch | {"__valid__": batch["__valid__"] & False}) == 0


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2"])
def test_recurrent_layers_are_refused_by_name_and_take_padded_batches(family):
    network = model(family)
    with pytest.raises(ss.ConfigError, match=f"{type(network).__name__}.*packed rows"):
        ss.model_inputs(network, run(chats(family).pack(300).batch(5))[0])
    assert loss_of(network, run(chats(family).batch(7))[0]) == loss_alone(network, family)


def test_the_check_finds_a_leak_and_wrong_positions_in_models_that_are_not_known():
    class Own(torch.nn.Module):
        def __init__(self, family):
            super().__init__()
            self.inner = model(family)

        def forward(self, input_ids, position_ids, use_cache, **_):
            return self.inner(input_ids, position_ids=position_ids, use_cache=use_cache)

    (batch,) = run(chats("llama").pack(300).batch(5))
    assert ss.model_inputs(Own("llama"), batch).keys() == {
        "use_cache",
        *(name for name in batch if name[:2] != "__"),
    }
    ss.testing.check_packing(sound := Own("llama"), batch)
    assert sound.training and not sound.inner.training
    for family in ("qwen2_vl", "lfm2"):
        with pytest.raises(AssertionError, match="sample 2 of row 0 .key '.'. has other logits"):
            ss.testing.check_packing(Own(family), batch)
    network = model("qwen3_vl")
    (batch,) = run(chats("qwen3_vl").pack(300).batch(5))
    batch["position_ids"] = batch["position_ids"].expand(4, -1, -1)
    with pytest.raises(AssertionError, match="other logits"):
        ss.testing.check_packing(network, batch)


def test_it_sees_through_wrappers():
    import peft
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    (batch,) = run(chats("qwen2_vl").pack(300).batch(5))
    expected = ss.model_inputs(model("qwen2_vl"), batch)
    lora = peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")
    address = f"tcp://127.0.0.1:{free_port()}"
    torch.distributed.init_process_group("gloo", address, rank=0, world_size=1)
    try:
        tuned = peft.get_peft_model(model("qwen2_vl"), lora)
        nested = torch.compile(torch.nn.parallel.DistributedDataParallel(tuned), backend="eager")
        sharded = FullyShardedDataParallel(model("qwen2_vl"), device_id=torch.device("cpu"))
        for wrapped in (nested, sharded, fully_shard(model("qwen2_vl"))):
            given = ss.model_inputs(wrapped, batch)
            assert given.keys() == expected.keys()
            assert given["position_ids"].equal(expected["position_ids"])
    finally:
        torch.distributed.destroy_process_group()
    ss.testing.check_packing(tuned, batch)
    prompt = peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")
    with pytest.raises(ss.ConfigError, match="learned prompt"):
        ss.model_inputs(peft.get_peft_model(model("llama"), prompt), batch)


def test_for_flash_attention_rows_with_pictures_become_one():
    network, (batch,) = model("qwen2_vl"), run(chats("qwen2_vl").pack(300).batch(5))
    expected, config = loss_of(network, batch), network.config.text_config
    config._attn_implementation_internal = "flash_attention_2"
    given = ss.model_inputs(network, batch)
    config._attn_implementation_internal = "sdpa"
    assert given["position_ids"].shape == (4, 1, batch["input_ids"].numel())
    assert network(**given).loss.item() == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_vl"])
def test_rows_that_were_packed_without_chat(family):
    samples = ss.samples(run(chats(family))).pack(300, fields=["input_ids", "labels"])
    network, (batch,) = model(family), run(samples.batch(5))
    network.set_attn_implementation("eager")
    assert loss_of(network, batch) == loss_alone(network, family)
    masked = batch | {"attention_mask": batch["segment_ids"] > 0}
    ss.testing.check_packing(network, masked)


def test_padding_on_the_left_moves_no_position_and_is_no_label():
    config = transformers.GPT2Config(vocab_size=256, n_layer=1, n_head=1, n_embd=8)
    network, texts = transformers.GPT2LMHeadModel(config).eval(), ["one", "and another"]
    tokens = ss.samples([{"text": text} for text in texts]).tokenize("bytes", length=16)
    (batch,) = run(tokens.batch(2).map(lambda batch: batch | {"labels": batch["input_ids"]}))
    alone = [torch.tensor([list(text.encode())]) for text in texts]
    total = sum(network(ids, labels=ids).loss * (ids.numel() - 1) for ids in alone)
    assert loss_of(network, batch) == pytest.approx(total.item() / 12, abs=1e-5)


@pytest.mark.parametrize("packs", [True, False])
def test_the_trainers_loss_leaves_out_padding(packs, tmp_path):
    network, samples = model("qwen2_5_vl"), chats("qwen2_5_vl")
    expected = loss_alone(network, "qwen2_5_vl")
    batches = samples.pack(300).batch(5) if packs else samples.batch(9)
    filler = batches.map(lambda batch: batch | {"__valid__": batch["__valid__"] & False})
    args = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, save_strategy="no")
    for pipeline, loss in [(batches, expected), (filler, 0)]:
        trainer = Trainer(network, args, loader=pipeline.loader(even="pad"))
        assert trainer.train().training_loss == loss


def test_the_manuals_program_with_a_tiny_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in (model("smolvlm"), processor("smolvlm")):
        part.save_pretrained("model")
    texts = [[{"user": "What is it?", "assistant": "A cup."}]] * 3
    pq.write_table(pa.table({"images": [[], PICTURES[:1], PICTURES], "texts": texts}), "0.parquet")
    (program,), names = blocks("docs/conversations.md", "python"), {}
    exec(program.replace(SMOL_VLM, "model").replace("finevision/", "0.parquet"), names)
    assert names["loss"] > 0 and names["batch"]["segment_ids"].max() == 3


@pytest.mark.slow
def test_a_killed_fine_tune_goes_on_with_equal_losses(tmp_path):
    ss.write(conversations(20), tmp_path / "data", shard_samples=7)
    for part in (model("smolvlm"), processor("smolvlm")):
        part.save_pretrained(tmp_path / "model")
    script = ROOT / "tools/benchmarks/fine_tune.py"
    result = json.loads(succeed([sys.executable, script, tmp_path / "model", tmp_path, 300]).stdout)
    assert result["exit of the killed run"] == -signal.SIGKILL
    assert len(result["losses"]) == 4 and result["losses after the resume"] == result["losses"][2:]
    assert result["losses"][0] == pytest.approx(result["first loss, unpacked"], abs=1e-4)
