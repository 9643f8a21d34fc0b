"""Any image-text-to-text model of transformers as a captioner."""

import copy
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from PIL import Image

from ....core.errors import ConfigError, check_choice, describe
from ....distributed.devices import pick_device
from ..escaping import ForTokenizer
from ..prompts import ALT_TOKENS, Question
from ..reasoning import without_reasoning
from ..retry import RETRY_TEMPERATURE
from .captioner import generation_options, marked

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DTYPES = ("auto", "float32", "bfloat16", "float16")
_TILING = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")
_RECORDED = ("model", "max_new_tokens", "temperature", "top_p", "dtype", "split_images")


class _Call(NamedTuple):
    inputs: Any
    beginnings: list[str]


@dataclass
class HuggingFaceCaptioner:
    """Its texts are `Question`s. The first release left beams and most tiling to the model."""

    model: str = DEFAULT_MODEL
    max_new_tokens: int = 96
    temperature: float = 0.0
    top_p: float = 1.0
    dtype: str = "auto"
    split_images: bool = False
    device: str = "auto"
    device_map: str | Mapping[str, Any] | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    alt_tokens: int = ALT_TOKENS
    as_first_released: bool = False

    def __post_init__(self) -> None:
        self.dtype = str(self.dtype).removeprefix("torch.")
        check_choice("dtype", self.dtype, *DTYPES)
        if self.device_map is not None and self.device != "auto":
            raise ConfigError("give a device or a device_map, not both")
        self.settings = {name: getattr(self, name) for name in _RECORDED}
        self.settings |= {"revision": self.revision} if self.revision else {}
        most, hotter = self.max_new_tokens, max(self.temperature, RETRY_TEMPERATURE)
        beams = {} if self.as_first_released else {"num_beams": 1}
        self._options = generation_options(most, self.temperature, self.top_p) | beams
        self._retry_options = generation_options(most, hotter, self.top_p) | {"num_beams": 1}

    def load(self) -> None:
        from transformers import AutoModelForImageTextToText, AutoProcessor  # slow to import

        device = pick_device(self.device, claim=True)
        dtype = self.dtype
        if dtype == "auto":
            dtype = "float32"
            if device.type == "cuda":
                dtype = "bfloat16" if torch.cuda.is_bf16_supported(False) else "float16"
        where: dict[str, Any] = {"revision": self.revision}
        where["trust_remote_code"] = bool(self.trust_remote_code)
        try:
            processor = AutoProcessor.from_pretrained(self.model, **where)
            network: Any = AutoModelForImageTextToText.from_pretrained(
                self.model, dtype=dtype, device_map=self.device_map, **where
            )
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
        # Some processors read their image processor's setting, and others override it in each call.
        switches = _TILING[:1] if self.as_first_released else _TILING
        found = (name for name in switches if hasattr(processor.image_processor, name))
        self._tiling = dict.fromkeys(found, self.split_images)
        for name in self._tiling:
            setattr(processor.image_processor, name, self.split_images)
        self.processor = processor
        self.network = (network if self.device_map else network.to(device)).eval()
        self._local = threading.local()

    def prepare(self, images: list[Image.Image], texts: list[Any]) -> list[_Call]:
        # A tokenizer changes its own padding settings on each call, so threads cannot share one.
        if not hasattr(self._local, "processor"):
            self._local.processor = copy.deepcopy(self.processor)
            self._local.as_text = ForTokenizer(self._local.processor, self.alt_tokens)
        processor = self._local.processor
        prompts, systems, beginnings = map(list, zip(*map(self._filled, texts)))
        if not processor.chat_template:
            return self._untemplated(processor, images, prompts, systems, beginnings)
        chats = list(map(_chat, prompts, systems))
        prompts = processor.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        bos = processor.tokenizer.bos_token
        inputs = processor(
            images=[[image] for image in images],
            text=list(map(_continued, prompts, beginnings)),
            padding=True,
            add_special_tokens=not (bos and prompts[0].startswith(bos)),
            return_tensors="pt",
            **self._tiling,
        )
        return [_Call(inputs, beginnings)]

    def _filled(self, question: Question) -> list[str]:
        as_text = self._local.as_text
        return [as_text.defused(text or "") for text in question.filled(as_text)]

    def _untemplated(
        self, processor: Any, images: list[Image.Image], *texts: list[str]
    ) -> list[_Call]:
        """Older models count positions through the padding, so only equal lengths share a call."""
        groups: list[tuple[int, list[Image.Image], list[str], list[str]]] = []
        for image, prompt, system, beginning in zip(images, *texts):
            prompt = _continued(_continued(system, prompt), beginning)
            length = len(processor.tokenizer(prompt)["input_ids"])
            if not groups or groups[-1][0] != length:
                groups.append((length, [], [], []))
            groups[-1][1].append(image)
            groups[-1][2].append(prompt)
            groups[-1][3].append(beginning)
        return [
            _Call(processor(images=some, text=prompts, return_tensors="pt", **self._tiling), begun)
            for _, some, prompts, begun in groups
        ]

    def generate(self, inputs: list[_Call]) -> list[str]:
        return [text for call in inputs for text in self._generate(call, self._options)]

    def draw_again(self, inputs: list[_Call]) -> list[str]:
        return [text for call in inputs for text in self._generate(call, self._retry_options)]

    def _generate(self, call: _Call, options: dict[str, Any]) -> list[str]:
        tokenizer, network = self.processor.tokenizer, self.network
        moved = copy.copy(call.inputs).to(network.device, dtype=network.dtype)
        prompt = moved["input_ids"].clone()
        with torch.inference_mode():
            output = network.generate(**moved, **options)
        width = prompt.shape[1]
        if output.shape[1] >= width and torch.equal(output[:, :width], prompt):
            output, prompt = output[:, width:], prompt[:, :0]
        # Others repeat the prompt with other special tokens around it, or not at all.
        texts, echoes = (
            tokenizer.batch_decode(ids, skip_special_tokens=True) for ids in (output, prompt)
        )
        rests = (text.strip().removeprefix(echo.strip()) for text, echo in zip(texts, echoes))
        captions = list(map(_with_beginning, call.beginnings, map(without_reasoning, rests)))
        ends = network.generation_config.eos_token_id
        ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
        return marked(captions, output, self.max_new_tokens, ends)


def _chat(prompt: str, system: str) -> list[dict[str, Any]]:
    user = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}
    first = {"role": "system", "content": [{"type": "text", "text": system}]}
    return [first, user] if system else [user]


def _continued(text: str, more: str) -> str:
    return f"{text} {more}" if more and text and not text[-1].isspace() else text + more


def _with_beginning(beginning: str, rest: str) -> str:
    rest = rest.strip()
    return (_continued(beginning, rest) if rest[:1] not in ".,;:!?" else beginning + rest).strip()
