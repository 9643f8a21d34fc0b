"""Any image-text-to-text model of transformers as a captioner."""

import copy
import threading
from typing import Any, NamedTuple

import torch
from PIL import Image

from ....core.errors import BadData, ConfigError, describe
from ....distributed.devices import pick_device
from ..escaping import ForTokenizer
from ..options import LocalOptions
from ..prompts import Question
from ..reasoning import without_reasoning
from ..retry import RETRY_TEMPERATURE
from .captioner import generation_options, marked

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_TILING = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")
_RECORDED = ("model", "max_new_tokens", "temperature", "top_p", "dtype", "split_images")


class _Call(NamedTuple):
    inputs: Any
    beginnings: list[str]


class HuggingFaceCaptioner:
    """Its texts are `Question`s, and its `options` are `LocalOptions`.

    The first release left beams and most tiling to the model.
    """

    def __init__(
        self, model: str = DEFAULT_MODEL, as_first_released: bool = False, **options: Any
    ) -> None:
        self.options = given = LocalOptions(model=model, **options)
        self.model, self.device, self._as_first_released = model, given.device, as_first_released
        self.settings = {name: getattr(given, name) for name in _RECORDED}
        self.settings |= {"revision": given.revision} if given.revision else {}
        most, hotter = given.max_new_tokens, max(given.temperature, RETRY_TEMPERATURE)
        beams = {} if as_first_released else {"num_beams": 1}
        self._first_try = generation_options(most, given.temperature, given.top_p) | beams
        self._later_tries = generation_options(most, hotter, given.top_p) | {"num_beams": 1}

    def load(self) -> None:
        from transformers import AutoModelForImageTextToText, AutoProcessor  # slow to import

        device = pick_device(self.device, claim=True)
        dtype = self.options.dtype
        if dtype == "auto":
            dtype = "float32"
            if device.type == "cuda":
                dtype = "bfloat16" if torch.cuda.is_bf16_supported(False) else "float16"
        where: dict[str, Any] = {"revision": self.options.revision}
        where["trust_remote_code"] = bool(self.options.trust_remote_code)
        try:
            processor = AutoProcessor.from_pretrained(self.model, **where)
            network: Any = AutoModelForImageTextToText.from_pretrained(
                self.model, dtype=dtype, device_map=self.options.device_map, **where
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
        switches = _TILING[:1] if self._as_first_released else _TILING
        found = (name for name in switches if hasattr(processor.image_processor, name))
        self._tiling = dict.fromkeys(found, self.options.split_images)
        for name in self._tiling:
            setattr(processor.image_processor, name, self.options.split_images)
        self.processor = processor
        self.network = (network if self.options.device_map else network.to(device)).eval()
        self._local = threading.local()

    def prepare(self, images: list[Any], texts: list[Any]) -> list[_Call]:
        # A tokenizer changes its own padding settings on each call, so threads cannot share one.
        if not hasattr(self._local, "processor"):
            self._local.processor = copy.deepcopy(self.processor)
            self._local.as_text = ForTokenizer(self._local.processor, self.options.alt_tokens)
        processor = self._local.processor
        prompts, systems, beginnings = map(list, zip(*map(self._filled, texts)))
        groups = [each if isinstance(each, list) else [each] for each in images]
        if not processor.chat_template:
            if any(len(group) > 1 for group in groups):
                raise BadData(f"{self.model} has no chat template, so it takes only one picture")
            images = [image for (image,) in groups]
            return self._untemplated(processor, images, prompts, systems, beginnings)
        chats = list(map(_chat, prompts, systems, map(len, groups)))
        prompts = processor.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        bos = processor.tokenizer.bos_token
        inputs = processor(
            images=groups,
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
        return [text for call in inputs for text in self._generate(call, self._first_try)]

    def draw_again(self, inputs: list[_Call]) -> list[str]:
        return [text for call in inputs for text in self._generate(call, self._later_tries)]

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
        return marked(captions, output, self.options.max_new_tokens, ends)


def _chat(prompt: str, system: str, pictures: int) -> list[dict[str, Any]]:
    content = [*({"type": "image"} for _ in range(pictures)), {"type": "text", "text": prompt}]
    user = {"role": "user", "content": content}
    first = {"role": "system", "content": [{"type": "text", "text": system}]}
    return [first, user] if system else [user]


def _continued(text: str, more: str) -> str:
    return f"{text} {more}" if more and text and not text[-1].isspace() else text + more


def _with_beginning(beginning: str, rest: str) -> str:
    rest = rest.strip()
    return (_continued(beginning, rest) if rest[:1] not in ".,;:!?" else beginning + rest).strip()
