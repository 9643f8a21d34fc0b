"""Tiny processors and random models of the families that do not download, and conversations."""

import functools
import json

import torch
from helpers import encode, photo

SMOL_VLM, SMOL_LM = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
PICTURES = [
    encode(photo(name).resize(size))
    for name, size in [("coffee", (60, 40)), ("rocket", (32, 64)), ("chelsea", (48, 48))]
]
_SPECIAL = [
    *["<pad>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<image>", "<video>", "<boi>", "<eoi>"],
    *["<bov>", "<eov>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"],
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
]
IDS = {token: number for number, token in enumerate(_SPECIAL)}
VOCABULARY = 280


def template(picture="<image>"):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
        f"{{{{ '{picture}' if part.type == 'image' else part.text }}}}"
        "{% endfor %}<|im_end|>\n{% endfor %}"
    )


def tokenizer(chat_template=None, **named):
    """Of bytes, and of a few runs of them, which merge across the edge of a picture's tokens."""
    import transformers as t
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    merges = [("Ċ", "Ċ"), ("ĊĊ", "Ċ"), ("Ġ", "A")]
    tokens = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(_SPECIAL)
    return t.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=named,
        chat_template=chat_template,
        model_input_names=["input_ids", "attention_mask"],
    )


@functools.cache
def processor(family):
    import transformers as t

    square, marked = {"height": 32, "width": 32}, template("<boi><image><eoi>")
    both = {"image_token": "<image>", "video_token": "<video>"}
    if family in ("llama", "lfm2"):
        return tokenizer(template())
    if family == "llava":
        pictures = t.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
        more = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        return t.LlavaProcessor(pictures, tokenizer(), 16, chat_template=template(), **more)
    if family == "smolvlm":
        sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
        return t.Idefics3Processor(t.Idefics3ImageProcessor(**sizes), tokenizer(), 4, template())
    if family == "gemma3":
        own = tokenizer(image_token="<image>", boi_token="<boi>", eoi_token="<eoi>")
        return t.Gemma3Processor(t.Gemma3ImageProcessor(size=square), own, template("<boi>"), 4)
    if family == "internvl":
        named = {"start_image_token": "<boi>", "end_image_token": "<eoi>", "video_token": "<video>"}
        own = tokenizer(context_image_token="<image>", **named)
        pictures = t.GotOcr2ImageProcessor(size=square, max_patches=2)
        return t.InternVLProcessor(pictures, own, t.InternVLVideoProcessor(), 4, template())
    size = {"size": {"shortest_edge": 256, "longest_edge": 8192}, "patch_size": 8}
    if family == "glm4v":
        parts = t.Glm4vImageProcessor(**size), tokenizer(**both), t.Glm4vVideoProcessor()
        return t.Glm4vProcessor(*parts, chat_template=marked)
    kind = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL"}.get(family, "Qwen3VL")
    videos = t.Qwen3VLVideoProcessor() if kind == "Qwen3VL" else t.Qwen2VLVideoProcessor()
    parts = t.Qwen2VLImageProcessor(**size), tokenizer(**both), videos
    return getattr(t, f"{kind}Processor")(*parts, chat_template=marked)


def model(family):
    """Its weights are large, so that a wrong position or neighbour shows."""
    import transformers as t

    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    small |= {"num_attention_heads": 2}
    text = small | {"vocab_size": VOCABULARY, "num_key_value_heads": 2, "initializer_range": 0.3}
    text |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    square, ids = small | {"image_size": 32, "patch_size": 8}, {"image_token_id": IDS["<image>"]}
    if family in ("llama", "lfm2"):
        layers = {"layer_types": ["conv", "full_attention"]} if family == "lfm2" else {}
        config = t.AutoConfig.for_model(family, **text, **layers)
    elif family == "llava":
        vision = t.CLIPVisionConfig(**square | {"patch_size": 16})
        config = t.LlavaConfig(vision_config=vision, text_config=t.LlamaConfig(**text), **ids)
    elif family == "smolvlm":
        text |= {"model_type": "llama"}
        config = t.Idefics3Config(vision_config=square, text_config=text, pad_token_id=0, **ids)
    elif family == "gemma3":
        text |= {"head_dim": 16, "sliding_window": 16}
        text |= {"layer_types": ["sliding_attention", "full_attention"]}
        ids = {"image_token_index": IDS["<image>"], "initializer_range": 0.3}
        config = t.Gemma3Config(
            text_config=text, vision_config=square, mm_tokens_per_image=4, **ids
        )
    elif family == "internvl":
        config = t.InternVLConfig(vision_config=square, text_config=text, **ids)
    else:
        config = t.AutoConfig.for_model(family, **_with_spatial_positions(family, text, ids))
    torch.manual_seed(0)
    is_text = family in ("llama", "lfm2")
    kind = t.AutoModelForCausalLM if is_text else t.AutoModelForImageTextToText
    return kind.from_config(config).eval()


def _with_spatial_positions(family, text, ids):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    text = text | {"rope_parameters": rope | {"partial_rotary_factor": 1.0}}
    vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "patch_size": 8}
    if family == "qwen2_vl":
        vision |= {"embed_dim": 32}
    else:
        vision |= {"intermediate_size": 32, "out_hidden_size": 32}
    if family.startswith("qwen3"):
        text |= {"head_dim": 16}
        vision |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    if family == "qwen3_5":
        text |= {"layer_types": ["linear_attention", "full_attention"]}
    ids = ids | {"video_token_id": IDS["<video>"]}
    return {"text_config": text, "vision_config": vision, **ids}


def conversation(number, pictures):
    """The members of a sample in LLaVA's layout, with one round or two."""
    turns = [
        ("human", "<image>\n" * pictures + f"What is {number}?"),
        ("gpt", "A cat." * (1 + number % 3)),
    ]
    turns += [("human", "Sure?"), ("gpt", "Yes")] * (number % 2)
    record = {"conversations": [{"from": who, "value": text} for who, text in turns]}
    members = {f"{n}.jpg": PICTURES[(number + n) % 3] for n in range(pictures)}
    return {"__key__": str(number), **members, "json": json.dumps(record).encode()}


def conversations(count, pictures=(0, 1, 3)):
    return [conversation(n, pictures[n % len(pictures)]) for n in range(count)]
