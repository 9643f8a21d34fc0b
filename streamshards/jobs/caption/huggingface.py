"""Any image-text-to-text model of transformers as a captioner."""

import copy
import threading
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image

from ...core.errors import ConfigError, check_choice, describe
from ...distributed.devices import pick_device
from .captioner import generation_options
from .prompts import PLAIN_PROMPT, PROMPT, Prompter

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DTYPES = ("auto", "float32", "bfloat16", "float16")


@dataclass
class HuggingFaceCaptioner:
    model: str = DEFAULT_MODEL
    prompt: str = PROMPT
    plain_prompt: str = PLAIN_PROMPT
    max_new_tokens: int = 96
    temperature: float = 0.0
    top_p: float = 1.0
    dtype: str = "auto"
    split_images: bool = False
    device: str = "auto"

    def __post_init__(self) -> None:
        self.dtype = str(self.dtype).removeprefix("torch.")
        check_choice("dtype", self.dtype, *DTYPES)
        self.settings = {name: value for name, value in vars(self).items() if name != "device"}
        self._options = generation_options(self.max_new_tokens, self.temperature, self.top_p)

    def load(self) -> None:
        from transformers import AutoModelForImageTextToText, AutoProcessor  # slow to import

        device = pick_device(self.device, claim=True)
        dtype = self.dtype
        if dtype == "auto":
            dtype = "float32"
            if device.type == "cuda":
                dtype = "bfloat16" if torch.cuda.is_bf16_supported(False) else "float16"
        try:
            processor = AutoProcessor.from_pretrained(self.model)
            network: Any = AutoModelForImageTextToText.from_pretrained(self.model, dtype=dtype)
            tokenizer = processor.tokenizer
        except Exception as error:
            hint = " Most need the 'caption' extra." if isinstance(error, ImportError) else ""
            raise ConfigError(
                f"{self.model!r} does not load as an image-text-to-text model: "
                f"{describe(error)}{hint}"
            ) from error
        tokenizer.padding_side = "left"
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        if hasattr(processor.image_processor, "do_image_splitting"):
            processor.image_processor.do_image_splitting = self.split_images
        self.processor, self.network = processor, network.to(device).eval()
        self._local = threading.local()

    def prepare(self, images: list[Image.Image], texts: list[str]) -> list[Any]:
        # A tokenizer changes its own padding settings on each call, so threads cannot share one.
        if not hasattr(self._local, "processor"):
            self._local.processor = copy.deepcopy(self.processor)
            self._local.prompter = Prompter(self.prompt, self.plain_prompt, self._local.processor)
        processor = self._local.processor
        prompts = [self._local.prompter(text) for text in texts]
        if not processor.chat_template:
            return self._untemplated(processor, images, prompts)
        content = ([{"type": "image"}, {"type": "text", "text": prompt}] for prompt in prompts)
        chats = [[{"role": "user", "content": each}] for each in content]
        prompts = processor.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        bos = processor.tokenizer.bos_token
        inputs = processor(
            images=[[image] for image in images],
            text=prompts,
            padding=True,
            add_special_tokens=not (bos and prompts[0].startswith(bos)),
            return_tensors="pt",
        )
        return [inputs]

    def _untemplated(
        self, processor: Any, images: list[Image.Image], prompts: list[str]
    ) -> list[Any]:
        """Older models count positions through the padding, so only equal lengths share a call."""
        groups: list[tuple[int, list[Image.Image], list[str]]] = []
        for image, prompt in zip(images, prompts):
            length = len(processor.tokenizer(prompt)["input_ids"])
            if not groups or groups[-1][0] != length:
                groups.append((length, [], []))
            groups[-1][1].append(image)
            groups[-1][2].append(prompt)
        return [
            processor(images=some, text=texts, return_tensors="pt") for _, some, texts in groups
        ]

    def generate(self, inputs: list[Any]) -> list[str]:
        return [caption for part in inputs for caption in self._generate(part)]

    def _generate(self, inputs: Any) -> list[str]:
        tokenizer, network = self.processor.tokenizer, self.network
        moved = copy.copy(inputs).to(network.device, dtype=network.dtype)
        prompt = moved["input_ids"].clone()
        with torch.inference_mode():
            output = network.generate(**moved, **self._options)
        width = prompt.shape[1]
        if output.shape[1] >= width and torch.equal(output[:, :width], prompt):
            output, prompt = output[:, width:], prompt[:, :0]
        # Others repeat the prompt with other special tokens around it, or not at all.
        texts, echoes = (
            tokenizer.batch_decode(ids, skip_special_tokens=True) for ids in (output, prompt)
        )
        return [
            text.strip().removeprefix(echo.strip()).strip() for text, echo in zip(texts, echoes)
        ]
