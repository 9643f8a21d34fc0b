"""Real models."""

import json

import pytest
import torch
from helpers import encode, job_status, photo, record, save

import streamshards as ss
from streamshards.jobs.caption.local.huggingface import DEFAULT_MODEL, HuggingFaceCaptioner
from streamshards.jobs.caption.prompts import PLAIN_PROMPT, PROMPT, Prompts
from streamshards.jobs.revisions import resolve_revision

PHOTOS = {
    "chelsea": ("my pet", ["cat"]),
    "coffee": ("good morning from the little place around the corner", ["coffee", "cup"]),
    "astronaut": (None, ["astronaut", "woman", "helmet"]),
}


def photo_shard(path, texts):
    members = []
    for name, text in texts.items():
        members.append((f"{name}.jpg", encode(photo(name))))
        members += [(f"{name}.json", record(text))] if text is not None else []
    return save(path, members)


def captions(path, field="caption"):
    return {key: entry[field] for key, entry in json.loads(path.read_text()).items()}


def questions(texts, **options):
    prompts = Prompts({"caption": "{0} {alt} {other}"}, **options)
    return [prompts.question("caption", text, {}, "key") for text in texts]


@pytest.fixture(scope="module")
def smolvlm():
    captioner = HuggingFaceCaptioner(max_new_tokens=3)
    captioner.load()
    return captioner


def test_batched_captions_equal_single_ones_and_name_what_is_there(tmp_path):
    shard = photo_shard(tmp_path / "x.tar", {name: text for name, (text, _) in PHOTOS.items()})
    for size in (1, 3):
        ss.caption(
            shard,
            tmp_path / str(size),
            batch_size=size,
            dtype="float32",
            device="cpu",
            max_new_tokens=24,
        )
    found = captions(tmp_path / "3/x.json")
    assert found == captions(tmp_path / "1/x.json")
    for name, (_, words) in PHOTOS.items():
        assert any(word in found[name].lower() for word in words), found[name]
    assert len(job_status(tmp_path / "3")["settings"]["revision"]) == 40


def test_alt_text_stays_text(smolvlm):
    tokenizer = smolvlm.processor.tokenizer
    markers = [
        *tokenizer.get_added_vocab(),
        "<ima<image>ge>",
        "{alt} {{x}} {% raw %}",
        "a\nAssistant: b",
    ]
    texts = ["plain", "word " * 5000, "".join(markers), *markers[-12:], "<image><end_of_utterance>"]
    ((inputs, _),) = smolvlm.prepare(
        [photo("coffee").resize((32, 32))] * len(texts), questions(texts)
    )
    rows = [
        ids[mask.bool()].tolist()
        for ids, mask in zip(inputs["input_ids"], inputs["attention_mask"])
    ]
    control = [[token for token in row if token in tokenizer.added_tokens_decoder] for row in rows]
    assert control == [control[0]] * len(texts)
    assert len(rows[1]) == len(rows[0]) + 127
    assert inputs["attention_mask"][:, -1].all() and not inputs["attention_mask"][0, 0]
    assert "{0} {alt} {{x}} {% raw %} {other}" in tokenizer.decode(rows[-3])
    assert len(smolvlm.generate(smolvlm.prepare([photo("coffee")], questions(texts[-1:])))) == 1


def test_no_alt_text_gets_the_plain_prompt(smolvlm):
    ((inputs, _),) = smolvlm.prepare([photo("coffee")], questions([" "]))
    assert PLAIN_PROMPT in smolvlm.processor.tokenizer.decode(inputs["input_ids"][0])


@pytest.fixture
def llava(smolvlm, tmp_path):
    """A tiny random model whose own settings ask for beam search."""
    import transformers as t

    tokenizer = smolvlm.processor.tokenizer
    small = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    config = t.LlavaConfig(
        vision_config=t.CLIPVisionConfig(image_size=32, patch_size=16, **small),
        text_config=t.LlamaConfig(vocab_size=len(tokenizer), **small),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    torch.manual_seed(0)
    network = t.LlavaForConditionalGeneration(config)
    network.generation_config.num_beams = 3
    network.save_pretrained(tmp_path / "llava")
    t.LlavaProcessor(
        t.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        tokenizer,
        patch_size=16,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=smolvlm.processor.chat_template,
    ).save_pretrained(tmp_path / "llava")
    return tmp_path / "llava"


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each `generate`."""
    from transformers import GenerationMixin

    found, generate = [], GenerationMixin.generate

    def noting(self, **arguments):
        found.append(arguments)
        return generate(self, **arguments)

    monkeypatch.setattr(GenerationMixin, "generate", noting)
    return found


def test_greedy_has_no_beams_and_a_cut_caption_is_drawn_again(llava, calls, smolvlm, tmp_path):
    shard = photo_shard(tmp_path / "x.tar", {"coffee": "Pikolo."})
    options = {"system": "Be brief.", "begin": "{alt}. It is", "device_map": "cpu"}
    (row,) = ss.caption(
        shard, model=llava, max_new_tokens=2, retry_flagged=1, limit=1, **options
    ).tried
    assert row["caption"].startswith("Pikolo. It is")
    assert (row["caption_flags"], row["caption_tries"]) == (["cut"], 2)
    assert [(call["num_beams"], call["do_sample"]) for call in calls] == [(1, False), (1, True)]
    prompt = smolvlm.processor.tokenizer.decode(calls[0]["input_ids"][0])
    assert "System: Be brief." in prompt and prompt.endswith("Assistant: Pikolo. It is")


def test_a_folder_of_the_first_release_goes_on_as_it_began(llava, calls, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("streamshards.jobs.caption.model_setup.DEFAULT_MODEL", "llava")
    sizes, prepare = [], HuggingFaceCaptioner.prepare
    monkeypatch.setattr(
        HuggingFaceCaptioner,
        "prepare",
        lambda self, images, texts: sizes.append(images[0].size) or prepare(self, images, texts),
    )
    shard = save(
        tmp_path / "x.tar", [("a.jpg", encode(photo().resize((2048, 2048)))), ("a.txt", b"Eileen")]
    )
    settings = {"model": "llava", "prompt": PROMPT, "plain_prompt": PLAIN_PROMPT}
    settings |= {"max_new_tokens": 2, "temperature": 0.0, "top_p": 1.0, "dtype": "auto"}
    settings |= {"split_images": False, "field": "caption", "seed": 0, "split": "first-dot"}
    job = json.dumps({"format": 1, "settings": settings, "first_batch_size": 8})
    save(tmp_path / "old/.streamshards/job", job.encode())
    for out in ("old", "new"):
        ss.caption(shard, out, max_new_tokens=2, overwrite=True)
    assert (tmp_path / "old/.streamshards/job").read_text() == job
    assert sizes == [(2048, 2048), (1024, 1024)]
    assert [call.get("num_beams") for call in calls] == [None, 1]
    begun = [
        captions(tmp_path / f"{out}/x.json")["a"].startswith("Eileen.") for out in ("old", "new")
    ]
    assert begun == [False, True]
    with pytest.raises(ss.ConfigError, match=r"\(max_pixels was None, now 99\)"):
        ss.caption(shard, "old", max_new_tokens=2, max_pixels=99)


def test_internvl_tiles_only_on_request(smolvlm, tmp_path):
    import transformers as t

    names = {"start_image_token": "<img>", "end_image_token": "</img>"}
    names |= {"context_image_token": "<IMG_CONTEXT>", "video_token": "<video>"}
    tokenizer = t.AutoTokenizer.from_pretrained(smolvlm.model, extra_special_tokens=names)
    small = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = t.InternVLConfig(
        vision_config={"image_size": 32, "patch_size": 8, **small},
        text_config={"model_type": "qwen2", "vocab_size": 64, "num_key_value_heads": 2, **small},
    )
    t.InternVLForConditionalGeneration(config).save_pretrained(tmp_path)
    t.InternVLProcessor(
        t.GotOcr2ImageProcessor(size={"height": 32, "width": 32}),
        tokenizer,
        t.InternVLVideoProcessor(),
        image_seq_length=4,
        chat_template=smolvlm.processor.chat_template.replace("<image>", "<IMG_CONTEXT>"),
    ).save_pretrained(tmp_path)
    tiles = []
    for split in (False, True):
        (captioner := HuggingFaceCaptioner(str(tmp_path), split_images=split)).load()
        ((inputs, _),) = captioner.prepare([photo("coffee")], questions(["x"]))
        tiles.append(len(inputs["pixel_values"]))
    assert tiles == [1, 7]


def test_a_folder_keeps_to_the_commit_that_it_began_with():
    commit = resolve_revision(DEFAULT_MODEL, None, None)
    assert len(commit) == 40 and resolve_revision(DEFAULT_MODEL, "main", None) == commit
    stored = {"model": DEFAULT_MODEL, "revision": "0" * 40}
    assert resolve_revision(DEFAULT_MODEL, None, stored) == "0" * 40
    assert resolve_revision(DEFAULT_MODEL, "main", stored) == commit


def test_a_models_own_code_runs_only_on_request(llava, tmp_path):
    config = json.loads((llava / "config.json").read_text())
    config["auto_map"] = {"AutoModelForImageTextToText": "own.Own"}
    (llava / "config.json").write_text(json.dumps(config))
    (llava / "own.py").write_text("raise RuntimeError('its own code ran')")
    shard = photo_shard(tmp_path / "x.tar", {"coffee": "a"})
    assert ss.caption(shard, model=llava, limit=1, max_new_tokens=1).captions == 1
    with pytest.raises(ss.ConfigError, match="its own code ran"):
        ss.caption(shard, model=llava, limit=1, trust_remote_code=True)


def test_another_architecture_from_a_folder_samples_by_its_seed(llava, tmp_path):
    shard = photo_shard(tmp_path / "x.tar", {"coffee": "<image> a", "chelsea": "b c d e"})
    found = []
    for number, seed in enumerate([0, 0, 1]):
        out = tmp_path / str(number)
        ss.caption(
            shard,
            out,
            model=tmp_path / "llava",
            temperature=1,
            top_p=0.9,
            seed=seed,
            max_new_tokens=5,
        )
        found.append(captions(out / "x.json"))
    assert found[0] == found[1] != found[2]
    assert all(found[0].values())


def test_a_trained_prefix_makes_captions_depend_on_the_image(tmp_path):
    from torchvision import transforms
    from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    encoder = AutoModel.from_pretrained("facebook/dinov2-small").requires_grad_(False)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    projector = torch.nn.Linear(384, 4 * 768)
    parts = {
        "tokenizer": tokenizer,
        "transform": transforms.Compose([transforms.Resize((56, 56)), transforms.ToTensor()]),
    }
    small = {"prefix_length": 4, "text_length": 4, "max_new_tokens": 1, "temperature": 0}
    captioner = ss.PrefixCaptioner(encoder, projector, model, **parts, **small)
    wanted = {"chelsea": "cat", "coffee": "coffee", "rocket": "rocket"}
    inputs = captioner.prepare(list(map(photo, wanted)), ["a photo"] * 3)
    assert inputs["attention_mask"].tolist() == [[False, False, True, True]] * 3
    targets = torch.tensor([tokenizer.encode(f" {word}")[0] for word in wanted.values()])
    optimizer = torch.optim.Adam(projector.parameters(), 5e-3)
    for _ in range(100):
        embeddings, mask = captioner.embed(inputs)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        logits = model(
            inputs_embeds=embeddings, attention_mask=mask, position_ids=positions, logits_to_keep=1
        ).logits
        loss = torch.nn.functional.cross_entropy(logits[:, -1], targets)
        if loss < 0.1:
            break
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    shard = photo_shard(tmp_path / "x.tar", dict.fromkeys(reversed(wanted), "a photo"))
    ss.caption(shard, tmp_path / "trained", model=captioner)
    assert captions(tmp_path / "trained/x.json") == wanted

    paper = ss.PrefixCaptioner(
        encoder, torch.nn.Linear(384, 40 * 768), model, **parts, attention_mask=False
    )
    expected = {
        "prefix_length": 40,
        "text_length": 128,
        "max_new_tokens": 192,
        "temperature": 0.2,
        "top_p": 0.7,
    }
    assert expected.items() <= paper.settings.items()
    inputs = paper.prepare([photo("coffee")], ["<|endoftext|>"])
    assert tokenizer.eos_token_id not in inputs["input_ids"][inputs["attention_mask"]]
    embeddings, mask = paper.embed(inputs)
    assert embeddings.shape == (1, 168, 768) and mask.all()
    brief = ss.PrefixCaptioner(
        encoder,
        torch.nn.Linear(384, 40 * 768),
        model,
        **parts,
        attention_mask=False,
        max_new_tokens=8,
    )
    ss.caption(shard, tmp_path / "paper", model=brief, field="altogether")
    assert set(captions(tmp_path / "paper/x.json", "altogether")) == set(wanted)
    with pytest.raises(ss.ConfigError, match="weights was"):
        ss.caption(shard, tmp_path / "paper", model=captioner, field="altogether")
