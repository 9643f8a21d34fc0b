"""The captioner of Altogether (arXiv 2410.17251), from the user's own modules."""

import copy
import hashlib
import threading
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image

from ....core.errors import ConfigError, check_int
from ....distributed.devices import pick_device
from .captioner import generation_options, marked


class PrefixCaptioner:
    """The captioner of Altogether (arXiv 2410.17251), for `ss.caption`, with the paper's defaults.

    A causal language model reads a prefix that is projected from the picture, then the left-padded
    alt-text, and goes on from there. To train the projector, use `embed(prepare(images, texts))`.

    Args:
        encoder: Gives one feature for each picture: a tensor, or an output with `image_embeds` or
            `pooler_output`.
        projector: Maps the L2-normalised feature to `prefix_length` embeddings, flat or not.
        language_model: One of transformers.
        tokenizer: That of the language model. It is copied.
        transform: Turns a PIL image into the tensor that `encoder` takes.
        prefix_length: Embeddings for each picture.
        text_length: Tokens of alt-text.
        max_new_tokens: Of a caption.
        temperature: 0 is greedy.
        top_p: By default 0.7 when it samples.
        attention_mask: Pass False for a checkpoint that was trained attending to the padding.
        pad_id: By default the tokenizer's pad token, else its EOS.
        device: The modules stay where they are unless you name one, such as "auto".

    Examples:
        >>> from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel
        >>> captioner = ss.PrefixCaptioner(
        ...     torch.nn.Identity(),
        ...     torch.nn.Linear(3, 40 * 8),
        ...     GPT2LMHeadModel(GPT2Config(n_embd=8, n_head=1, n_layer=1)),
        ...     tokenizer=AutoTokenizer.from_pretrained("openai-community/gpt2"),
        ...     transform=lambda image: torch.tensor(image.getpixel((0, 0))) / 255,
        ...     max_new_tokens=4,
        ... )
        >>> ss.caption("data/", "prefixed/", model=captioner).captions
        8
    """

    def __init__(
        self,
        encoder: torch.nn.Module,
        projector: torch.nn.Module,
        language_model: Any,
        *,
        tokenizer: Any,
        transform: Callable[[Image.Image], torch.Tensor],
        prefix_length: int = 40,
        text_length: int = 128,
        max_new_tokens: int = 192,
        temperature: float = 0.2,
        top_p: float | None = None,
        attention_mask: bool = True,
        pad_id: int | None = None,
        device: str | None = None,
    ) -> None:
        self.encoder, self.projector, self.language_model = encoder, projector, language_model
        self._tokenizer, self._transform, self._device = copy.deepcopy(tokenizer), transform, device
        self._tokenizer.truncation_side = "right"
        self._prefix_length = check_int("prefix_length", prefix_length)
        self._text_length = check_int("text_length", text_length)
        self._masked = attention_mask
        top_p = (0.7 if temperature else 1.0) if top_p is None else top_p
        self._options = generation_options(max_new_tokens, temperature, top_p)
        ids = (pad_id, tokenizer.pad_token_id, tokenizer.eos_token_id)
        self._pad_id = next((each for each in ids if each is not None), None)
        if self._pad_id is None:
            raise ConfigError("the tokenizer has neither a pad nor an EOS token; pass pad_id=")

    @property
    def settings(self) -> dict[str, Any]:
        """Names the weights by a sample of each tensor, so that another checkpoint is noticed."""
        digest = hashlib.sha256()
        for module in self._modules():
            for weights in module.parameters():
                flat = weights.detach().flatten()
                digest.update(flat[:: len(flat) // 64 + 1].float().cpu().numpy().tobytes())
        return {
            "weights": digest.hexdigest()[:16],
            "prefix_length": self._prefix_length,
            "text_length": self._text_length,
            "attention_mask": self._masked,
            "pad_id": self._pad_id,
            **self._options,
        }

    def load(self) -> None:
        for module in self._modules():
            module.eval()
            if self._device is not None:
                module.to(pick_device(self._device, claim=True))

    def prepare(self, images: list[Image.Image], texts: list[str]) -> dict[str, torch.Tensor]:
        with _TOKENIZING:
            rows = self._tokenizer(
                texts,
                add_special_tokens=False,
                split_special_tokens=True,
                truncation=True,
                max_length=self._text_length,
            )["input_ids"]
        padding = [self._text_length - len(row) for row in rows]
        return {
            "pixels": torch.stack([self._transform(image) for image in images]),
            "input_ids": torch.tensor([[self._pad_id] * n + row for n, row in zip(padding, rows)]),
            "attention_mask": torch.arange(self._text_length) >= torch.tensor(padding)[:, None],
        }

    def embed(self, inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """The embeddings that generation starts from, and their mask. Gradients flow through."""
        output = self.encoder(_like(inputs["pixels"], self.encoder))
        features = output if isinstance(output, torch.Tensor) else _pooled(output)
        prefix = self.projector(
            _like(torch.nn.functional.normalize(features, dim=-1), self.projector)
        )
        table = self.language_model.get_input_embeddings()
        text = table(inputs["input_ids"].to(table.weight.device))
        if prefix[0].numel() != self._prefix_length * text.shape[-1]:
            raise ConfigError(
                f"the projector gives {tuple(prefix.shape[1:])} for an image, but the prefix needs "
                f"{self._prefix_length} x {text.shape[-1]} numbers"
            )
        embeddings = torch.cat(
            [prefix.reshape(len(text), self._prefix_length, -1).to(text), text], 1
        )
        mask = embeddings.new_ones(embeddings.shape[:2], dtype=torch.int64)
        if self._masked:
            mask[:, self._prefix_length :] = inputs["attention_mask"]
        return embeddings, mask

    def generate(self, inputs: dict[str, torch.Tensor]) -> list[str]:
        with torch.inference_mode():
            embeddings, mask = self.embed(inputs)
            output = self.language_model.generate(
                inputs_embeds=embeddings,
                attention_mask=mask,
                pad_token_id=self._tokenizer.eos_token_id,
                eos_token_id=self._tokenizer.eos_token_id,
                **self._options,
            )
        with _TOKENIZING:
            texts = self._tokenizer.batch_decode(output, skip_special_tokens=True)
        most, end = self._options["max_new_tokens"], self._tokenizer.eos_token_id
        return marked([text.strip() for text in texts], output, most, end)

    def _modules(self) -> tuple[torch.nn.Module, ...]:
        return self.encoder, self.projector, self.language_model


# A tokenizer changes its own settings on each call.
_TOKENIZING = threading.Lock()


def _like(tensor: torch.Tensor, module: torch.nn.Module) -> torch.Tensor:
    weights = next(module.parameters(), None)
    return tensor if weights is None else tensor.to(weights)


def _pooled(output: Any) -> torch.Tensor:
    for name in ("image_embeds", "pooler_output"):
        if isinstance(features := getattr(output, name, None), torch.Tensor):
            return features
    raise ConfigError(
        "the encoder must give a tensor, or an output with image_embeds or pooler_output"
    )
