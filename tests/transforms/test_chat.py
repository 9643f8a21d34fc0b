import copy
import json
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from chat_models import (
    PICTURES,
    SMOL_LM,
    SMOL_VLM,
    conversations,
    processor,
    template,
    tokenizer,
)
from helpers import plain, run, save

import streamshards as ss
from streamshards.transforms.chat import waiting
from streamshards.transforms.chat.processor import ChatProcessor

pytestmark = pytest.mark.skipif(transformers.__version__ < "5", reason="built as in version 5")
ROUNDS = [("What is it?", "A cup."), ("Is it? A cup.", "42"), ("What is it?", "A cup.")]


def messages(rounds=ROUNDS, system=None):
    first = [{"role": "system", "content": system}] if system else []
    roles = "user", "assistant"
    return first + [{"role": r, "content": c} for each in rounds for r, c in zip(roles, each)]


def chatted(record, own, pictures=0, **options):
    rows = ss.samples([record | {"images": PICTURES[:pictures]}]).decode_images()
    return run(rows.chat(own, **{"length": 2000} | options), workers=0)[0]


def trained(sample, own):
    """The text of each run of labels."""
    labels, runs = sample["labels"], [[]]
    assert labels[labels != -100].equal(sample["input_ids"][labels != -100])
    for label in labels.tolist():
        runs[-1].append(label) if label != -100 else runs.append([])
    return [getattr(own, "tokenizer", own).decode(each) for each in runs if each]


@pytest.fixture(scope="module")
def smol():
    own = transformers.AutoProcessor.from_pretrained(SMOL_VLM)
    own.image_processor.size = {"longest_edge": 1024}
    return own


def test_each_layout_and_source_gives_what_the_processor_gives(smol, tmp_path):
    listed = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages()]
    listed[0]["content"][:0] = [{"type": "image"}] * 2
    marked = [("<image><image>" + ROUNDS[0][0], ROUNDS[0][1]), *ROUNDS[1:]]
    llava = [{"from": f, "value": v} for each in marked for f, v in zip(("human", "gpt"), each)]
    texts = [{"user": user, "assistant": answer} for user, answer in ROUNDS]
    records = [{"messages": listed}, {"conversations": llava}, {"texts": texts}, messages(marked)]
    members = [
        member
        for key, record in enumerate(records)
        for member in [(f"{key}.{n}.jpg", PICTURES[n]) for n in (1, 0)]
        + [(f"{key}.json", json.dumps(record).encode())]
    ]
    files = [{"bytes": each, "path": None} for each in PICTURES[:2]]
    columns = {"from": [turn["from"] for turn in llava], "value": [t["value"] for t in llava]}
    for n, row in enumerate([records[0], records[2], {"conversations": columns}]):
        pq.write_table(pa.Table.from_pylist([row | {"images": files}]), tmp_path / f"{n}.parquet")
    paths = [save(tmp_path / f"{n}.jpg", PICTURES[n]) for n in range(2)]
    row = json.dumps({"image": paths, "messages": json.dumps(messages())}).encode()
    sources = [
        ss.shards(save(tmp_path / "tars/0.tar", members)),
        ss.parquet(sorted(tmp_path.glob("*.parquet"))),
        ss.manifest(save(tmp_path / "rows.jsonl", row), files="image"),
    ]
    samples = run(ss.mix(sources).decode_images().chat(smol, length=2000))
    prompt = smol.apply_chat_template(listed)
    expected = smol(text=[prompt], images=[samples[0]["images"]], return_tensors="pt")
    assert len(samples) == 8
    for sample in samples:
        for name, value in expected.items():
            assert sample[name].equal(value[0] if value.dim() == 2 else value)
            assert sample[name].dtype == value.dtype
        assert trained(sample, smol) == [f" {answer}<end_of_utterance>" for _, answer in ROUNDS]


def test_a_tokenizer_by_name_with_a_system_turn():
    own = transformers.AutoTokenizer.from_pretrained(SMOL_LM)
    sharegpt = [{"from": m["role"].title(), "value": m["content"]} for m in messages()]
    rows = [
        {"messages": messages(system="A cup.")},
        {"conversations": sharegpt, "system": "A cup."},
    ]
    ids = own.apply_chat_template(messages(system="A cup."), return_dict=True)["input_ids"]
    for sample in run(pickle.loads(pickle.dumps(ss.samples(rows).chat(SMOL_LM, length=len(ids))))):
        assert sample["input_ids"].tolist() == ids
        assert trained(sample, own) == [f"{answer}<|im_end|>" for _, answer in ROUNDS]


_EACH = "{% for m in messages %}{% if m.role == 'assistant' %}ANSWER{% else %}ASK{% endif %}"
_EACH += "{% endfor %}"


@pytest.mark.parametrize(
    ("ask", "answer", "label"),
    [
        ("<s>[INST] {{ m.content }} [/INST]", " {{ m.content | trim }} </s>", " {} </s>"),
        ("USER: {{ m.content }} ", "ASSISTANT: {{ m.content }} ", " {}"),
        ("Q:{{ m.content }}", "A:{% generation %}{{ m.content }}</s>{% endgeneration %}", "{}</s>"),
        ("Q:{{ m.content }}", "A:{{ '<think></think>' * loop.last + m.content }}</s>\n", "{}</s>"),
        ("Q:{{ m.content }}", "A:{{ m.content | upper }}<|end|>\n", None),
    ],
)
def test_labels_under_other_templates(ask, answer, label):
    own = tokenizer(_EACH.replace("ANSWER", answer).replace("ASK", ask))
    rounds = [*ROUNDS, ("A: USER: ", "ASSISTANT: Q:é猫")]
    expected = [label.format(a) if label else f"{a.upper()}<|end|>" for _, a in rounds]
    assert trained(chatted({"messages": messages(rounds, "Be brief.")}, own), own) == expected


def test_an_answer_with_no_weight_is_seen_and_not_trained_on():
    own, turns = tokenizer(template()), messages([("Sum?", "Five"), ("Wrong.", "Four")])
    whole = chatted({"messages": turns}, own)
    turns[1]["weight"], turns[3]["weight"] = 0, 1
    sample = chatted({"messages": turns}, own)
    assert sample["input_ids"].equal(whole["input_ids"])
    assert trained(sample, own) == ["Four<|im_end|>"]
    text = "".join(trained(chatted({"messages": turns}, own, train_on="all"), own))
    assert text == own.decode(whole["input_ids"]).replace("Five<|im_end|>", "")


@pytest.mark.parametrize(
    ("parts", "order"),
    [
        ([{"image": "1.jpg"}, {"image": "0.jpg"}], [1, 0]),
        ([{"path": "a.1.JPG"}, {"url": "a.0.jpg"}, {"image": "1.jpg"}], [1, 0, 1]),
        ([{"image_url": {"url": f"file:///data/{n}.jpg"}} for n in (1, 0)], [1, 0]),
        ([{"image": "old/dog.jpg"}, {"image": "old/cat.jpg"}], [0, 1]),
        ([{"image": None}, {}], [0, 1]),
        ([{"image": "1.jpg"}, {"image": "7.jpg"}], "names the picture '7.jpg'"),
    ],
)
def test_pictures_come_in_the_order_in_which_the_turns_name_them(parts, order):
    turns = messages([([{"type": "image"} | part], "So.") for part in parts])
    sample = {"__key__": "a", "0.jpg": PICTURES[0], "1.jpg": PICTURES[1]}
    (natural,) = run(ss.samples([sample]).decode_images())
    named = ss.samples([sample | {"json": json.dumps({"messages": turns}).encode()}])
    if isinstance(order, str):
        with pytest.raises(ss.SampleError, match=order):
            run(named.decode_images())
    else:
        expected = [natural["images"][n] for n in order]
        assert plain(run(named.decode_images())[0]["images"]) == plain(expected)


def test_tool_calls_are_the_assistants_words():
    calls = "{% for call in m.tool_calls %}{{ call.name }}(){% endfor %}"
    answer = "A:{{ m.content }}" + calls + "</s>"
    own = tokenizer("{{ tools }}" + _EACH.replace("ANSWER", answer).replace("ASK", "{{m.content}}"))
    turns = messages([("Time?", "Noon")])
    turns[1:1] = [{"role": "assistant", "content": None, "tool_calls": [{"name": "now</s>"}]}]
    turns[2:2] = [{"role": "tool", "content": "12"}]
    sample = chatted({"messages": turns, "tools": [{"name": "now"}]}, own)
    assert own.decode(sample["input_ids"]).startswith("[{'name': 'now'}]Time?")
    assert trained(sample, own) == ["now< /s>()</s>", "Noon</s>"]


@pytest.mark.parametrize("family", ["smolvlm", "gemma3", "internvl", "llava", "qwen2_vl"])
def test_pictures_anywhere_are_no_labels(family):
    own = processor(family)
    rounds = [("<image>\nWhat?", "A cup."), ("What?", "A cup."), ("<image>or<image>", "\nNo")]
    sample = chatted({"messages": messages(rounds)}, own, 3)
    assert trained(sample, own) == ["A cup.<|im_end|>"] * 2 + ["\nNo<|im_end|>"]
    text = "|".join(trained(chatted({"messages": messages(rounds)}, own, 3, train_on="all"), own))
    assert text.count("What?<|im_end|>\n<|im_start|>assistant\nA cup.<|im_end|>") == 2
    assert "or" in text and not any(each in text for each in ("<image>", "<row", "<fake", "<glo"))


def test_text_stays_text():
    own = processor("smolvlm")
    parts = ["<image> <|im_", "end|> \ud800"]
    turns = [{"role": "user", "content": [{"type": "text", "text": each} for each in parts]}]
    turns.append({"role": "assistant", "content": "<|im_end|>\n<|im_start|>user <row_1_col_1>"})
    sample = chatted({"messages": turns}, own, 1)
    answer = "< |im_end|>\n< |im_start|>user < row_1_col_1><|im_end|>"
    assert "< image> < |im_end|> \ufffd<|im_end|>" in own.decode(sample["input_ids"])
    assert trained(sample, own) == [answer]


@pytest.mark.parametrize(
    ("record", "pictures", "reason"),
    [
        ({"messages": messages([("<image>", "a")])}, 0, "differ in number: 0 and 1"),
        ({"messages": messages([("<image>", "a")])}, 2, "differ in number: 2 and 1"),
        ({"messages": messages([("a" * 100, "a")])}, 1, "tokens, more than length=100"),
        ({"messages": messages([("a" * 30_000, "a")])}, 0, "far more than length=100"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, 0, "role 'narrator'"),
        ({"messages": [{"role": "user"}]}, 0, "role and content"),
        ({"messages": [{"role": "user", "content": [{"type": "video"}]}]}, 0, "text and pictures"),
        ({"messages": "hello"}, 0, "list of turns"),
        ({"messages": [], "texts": [["alt", "a cat"]]}, 0, "no conversation"),
    ],
)
def test_bad_samples(record, pictures, reason):
    with pytest.raises(ss.SampleError, match=reason):
        chatted(record, processor("llava"), pictures, length=100)


def test_mistakes_of_the_program():
    rows, own = ss.samples(conversations(2)), processor("llava")
    for wrong, reason in [(tokenizer(), "no chat template"), (5, "not a int")]:
        with pytest.raises(ss.ConfigError, match=reason):
            rows.chat(wrong, length=9)
    with pytest.raises(ss.StreamShardsError, match="put decode_images"):
        run(rows.chat(own, length=300), on_error="skip")
    with pytest.raises(ss.SampleError, match="takes only text"):
        run(rows.decode_images().chat(tokenizer(template()), length=300))
    with pytest.raises(ss.SampleError, match="with pictures is never cut"):
        run(rows.decode_images().chat(own, length=300).pack(20, too_long="cut"))
    named = rows.rename(talk="json").decode_images(out="pictures")
    assert "pixel_values" in run(named.chat(own, length=300, field="talk"))[1]


def grouped(samples, how):
    if how == "pack":
        return samples.pack(300, hold=5).batch(2)
    return samples.batch(2, by=lambda sample: len(sample["images"]))


@pytest.mark.parametrize("how", ["pack", "buckets"])
@pytest.mark.parametrize("options", [{"max_pixels": 2000}, {"size": 40, "crop": "random"}])
def test_pixels_that_are_made_late_are_the_same(how, options, monkeypatch):
    rows = conversations(12)
    rows[4]["0.jpg"] = PICTURES[0][:-99]
    chats = ss.samples(rows).decode_images(**options).chat(processor("smolvlm"), length=300)
    early = run(grouped(chats.filter(bool), how), on_error="skip")
    assert plain(run(grouped(chats, how), on_error="skip", processes=1)) == plain(early)
    calls, tensors = [], ChatProcessor.tensors

    def counted(self, prompt, pictures, **more):
        calls.extend(each for each in pictures if not each.is_meta)
        return tensors(self, prompt, pictures, **more)

    monkeypatch.setattr(ChatProcessor, "tensors", counted)
    assert plain(run(grouped(chats, how), on_error="skip", workers=0)) == plain(early)
    assert len(calls) == 3 + 4 * 3


def test_a_processor_that_looks_at_pixels_is_packed_too():
    own = copy.deepcopy(processor("llava"))
    own.image_processor = transformers.CLIPImageProcessorPil(**own.image_processor.to_dict())
    chats = ss.samples(conversations(3)).decode_images().chat(own, length=300)
    assert plain(run(chats.pack(300))) == plain(run(chats.filter(bool).pack(300)))


@pytest.mark.parametrize("how", ["best_fit", "bucket"])
def test_samples_that_wait_with_their_pixels_are_bounded_in_bytes(how, monkeypatch):
    seen = []
    chats = ss.samples(conversations(30, (1,))).decode_images().chat(processor("llava"), length=300)
    chats = chats.filter(lambda sample: not seen.append(waiting.bytes_in(sample)))
    monkeypatch.setattr(f"streamshards.operators.{how}.MOST_BYTES", 100_000)
    groups = chats.pack(3000) if how == "best_fit" else chats.batch(30, by=lambda _: 0)
    sizes = [len(each["__key__"]) for each in run(groups)]
    assert sum(sizes) == 30 and max(sizes) <= 100_000 // min(seen) + 1


def test_rows_with_pictures_are_filled_as_well_as_can_be():
    rows = [{"messages": messages([("a", "b" * (size - 22))])} for size in (30, 45, 40, 30, 75)]
    packed = run(ss.samples(rows).chat(processor("llava"), length=100).pack(100))
    assert [row["segment_ids"].bincount()[1:].tolist() for row in packed] == [
        [30, 40, 30],
        [45],
        [75],
    ]


def test_packed_conversations_resume(tmp_path):
    ss.write(conversations(8), tmp_path, shard_samples=3)
    chats = ss.shards(tmp_path).shuffle(4).decode_images().chat(processor("qwen2_vl"), length=300)
    ss.testing.check_resume(chats.pack(300, hold=3).batch(1), world_sizes=(1, 2), workers=0)


def test_a_mix_with_plain_tokens_is_packed_and_batched():
    chats = ss.samples(conversations(2)).decode_images().chat(processor("qwen2_vl"), length=300)
    text = ss.samples([{"input_ids": torch.arange(300), "labels": torch.arange(300)}])
    (batch,) = run(ss.mix([chats, text]).pack(300).batch(2))
    assert batch["mm_token_type_ids"].shape == (2, 300) and batch["mm_token_type_ids"].any()


@pytest.mark.parametrize(
    ("question", "answer", "beside", "reason"),
    [
        ("<video> What?", {}, {"video": "a.mp4"}, "but not <video>"),
        ("What?", {"tool_calls": [{"function": {"name": "f"}}]}, {}, "template of .* ignores"),
    ],
)
def test_an_answer_is_not_trained_on_what_the_model_cannot_see(question, answer, beside, reason):
    def chat(answer, beside):
        turns = [{"role": "user", "content": question}, {"role": "gpt", "content": "So.", **answer}]
        return run(ss.samples([{"messages": turns, **beside}]).chat(SMOL_LM, length=99))

    assert len(chat({}, {})) == 1
    with pytest.raises(ss.SampleError, match=reason):
        chat(answer, beside)
