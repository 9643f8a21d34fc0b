"""An image-text-to-text model with random weights, for a machine that cannot download one."""

import torch

SPECIAL = ("<unk>", "<pad>", "</s>", "<image>")
WORDS = ("a", "red", "blue", "cat", "cup", "on", "the", "table")
TEMPLATE = (
    "{% for part in messages[-1].content %}"
    "{{ '<image>' if part.type == 'image' else part.text }} "
    "{% endfor %}"
)


def save_tiny_model(folder):
    """It says only WORDS, and never stops by itself."""
    import transformers as t
    from tokenizers import Tokenizer, models, pre_tokenizers

    ids = {word: number for number, word in enumerate(SPECIAL + WORDS)}
    words = Tokenizer(models.WordLevel(ids, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(list(SPECIAL))
    tokenizer = t.PreTrainedTokenizerFast(
        tokenizer_object=words,
        unk_token="<unk>",
        pad_token="<pad>",
        eos_token="</s>",
        model_input_names=["input_ids", "attention_mask"],
    )
    t.LlavaProcessor(
        t.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        tokenizer,
        patch_size=16,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = t.LlavaConfig(
        vision_config=t.CLIPVisionConfig(
            image_size=32, patch_size=16, num_hidden_layers=2, **sizes
        ),
        text_config=t.LlamaConfig(vocab_size=len(ids), num_hidden_layers=1, **sizes),
        image_token_index=ids["<image>"],
    )
    torch.manual_seed(0)
    network = t.LlavaForConditionalGeneration(config)
    network.generation_config.suppress_tokens = list(range(len(SPECIAL)))
    network.save_pretrained(folder)
    return str(folder)
