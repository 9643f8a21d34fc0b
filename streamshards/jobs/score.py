"""`ss.score`: how well each caption, and the alt-text, fits its image."""

import copy
import os
import threading
from typing import Any

import torch

from ..api.pipeline import Pipeline
from ..api.starters import Spec
from ..core.errors import ConfigError, check_int, check_names, describe
from ..distributed.devices import pick_device
from ..io.output.locations import location_of
from ..io.text import mend_surrogates
from .annotate import write_rows
from .bounded_image import MAX_PIXELS, with_image
from .engine.calls import JobFunction
from .engine.options import RunOptions
from .engine.summary import Summary
from .folder.description import stored_settings
from .inputs import INPUT_OPTIONS, pipeline_of
from .revisions import resolve_revision

SCORE_MODEL = "google/siglip-base-patch16-224"
SCORE = "_score"
_ALT = "__alt__"
_LONGEST_TEXT = 4096  # characters, far more than any such model reads


class Similarity(JobFunction):
    """The cosine of a dual encoder's image and text features. No text gives no score."""

    def __init__(self, model: str, revision: str | None, device: str, fields: list[str]) -> None:
        self._model, self._revision, self._device = model, revision, device
        self._texts = {f"{name}{SCORE}": name for name in fields} | {f"alt{SCORE}": _ALT}
        self.uses_gpu = device != "cpu"

    @property
    def types(self) -> dict[str, Any]:
        return dict.fromkeys(self._texts, float)

    def load(self) -> None:
        from transformers import AutoModel, AutoProcessor  # slow to import

        try:
            processor = AutoProcessor.from_pretrained(self._model, revision=self._revision)
            network: Any = AutoModel.from_pretrained(self._model, revision=self._revision)
            self._length = network.config.text_config.max_position_embeddings
            self._features = network.get_image_features, network.get_text_features
        except Exception as error:
            hint = " SigLIP needs the 'score' extra." if isinstance(error, ImportError) else ""
            raise ConfigError(
                f"{self._model!r} does not load as an image-text model such as CLIP or SigLIP: "
                f"{describe(error)}{hint}"
            ) from error
        self._processor, self._local = processor, threading.local()
        self._network = network.to(pick_device(self._device, claim=True)).eval()

    def prepare(self, sample: dict[str, Any]) -> dict[str, Any]:
        if not hasattr(self._local, "processor"):
            self._local.processor = copy.deepcopy(self._processor.image_processor)
        pixels = self._local.processor(images=[sample["image"]], return_tensors="pt")
        texts = {column: sample.get(field) for column, field in self._texts.items()}
        return {"__key__": sample["__key__"], "pixels": dict(pixels), **texts}

    def __call__(self, samples: list[dict[str, Any]]) -> dict[str, list[float | None]]:
        scores: dict[str, list[float | None]] = {}
        with torch.inference_mode():
            pixels = [sample["pixels"] for sample in samples]
            images = self._embed(0, {n: torch.cat([each[n] for each in pixels]) for n in pixels[0]})
            for column in self._texts:
                texts = [_text_of(sample[column]) for sample in samples]
                # SigLIP was trained on text of one length, and reads its last position.
                tokens = self._processor.tokenizer(
                    texts,
                    padding="max_length",
                    truncation=True,
                    max_length=self._length,
                    split_special_tokens=True,
                    return_tensors="pt",
                )
                cosines = (images * self._embed(1, tokens)).sum(-1).tolist()
                scores[column] = [round(n, 4) if text else None for n, text in zip(cosines, texts)]
        return scores

    def _embed(self, side: int, inputs: Any) -> torch.Tensor:
        device, dtype = self._network.device, self._network.dtype
        moved = {
            name: value.to(device, dtype if value.is_floating_point() else value.dtype)
            for name, value in inputs.items()
        }
        output = self._features[side](**moved)
        # transformers 4 gives the bare tensor.
        features = output if isinstance(output, torch.Tensor) else output.pooler_output
        return torch.nn.functional.normalize(features.float(), dim=-1)


def score(
    spec: Spec | Pipeline,
    out: str | os.PathLike[str],
    *,
    captions: str | os.PathLike[str] | None = None,
    fields: str | list[str] | None = None,
    model: str | os.PathLike[str] = SCORE_MODEL,
    revision: str | None = None,
    device: str = "auto",
    alt_field: str | None = None,
    batch_size: int = 32,
    **options: Any,
) -> Summary:
    """Writes how well each caption, and the alt-text, fits its picture (the `score` extra).

    Each sample gets `NAME_score` and `alt_score`: the cosine of the model's features, or None for
    no text. Scores of different models do not compare. It is a job like `ss.annotate`, and a rerun
    scores again the shards whose captions have changed.

    Args:
        spec: What `ss.caption` takes.
        out: A folder or a URL.
        captions: The folder of a caption job. Without it, only the alt-text is scored.
        fields: The captions' names, by default those that the job recorded.
        model: A dual encoder such as CLIP or SigLIP. The default reads a text's first 64 tokens.
        revision: A branch, tag or commit of it.
        device: "auto" is this rank's GPU, else the CPU.
        alt_field: The member, JSON key or column that holds the alt-text.
        batch_size: Samples in one call of the model.
        **options: Those of `ss.annotate` from `format` on, and those of `ss.caption` for reading.

    Raises:
        JobError: Some shards were broken.
        ConfigError: The model does not load, or the folder holds other work.

    Examples:
        >>> ss.score("data/00000.tar", "scores/").rows
        2
    """
    reading = {name: options.pop(name) for name in INPUT_OPTIONS & options.keys()}
    format, redo = options.pop("format", "json"), options.pop("redo", None)
    run, given = RunOptions(**options), pipeline_of(spec, reading)
    pipeline = given.alt_text(field=alt_field, missing="empty").map(_with_alt_aside)
    names = list(check_names("fields", fields or ()))
    if captions is not None:
        made = stored_settings(location_of(captions)) or {}
        names = names or list(made.get("ask") or [made.get("field", "caption")])
        pipeline = pipeline.join(captions).map(_HasFields(names))
    model = os.fspath(model)
    revision = resolve_revision(model, revision, stored_settings(location_of(out)))
    similarity = Similarity(model, revision, str(device), names)
    settings = {"model": model, "revision": revision, "fields": names, "alt_field": alt_field}
    batches = with_image(pipeline, MAX_PIXELS).map(similarity.prepare)
    batches = batches.batch(check_int("batch_size", batch_size), collate=list)
    return write_rows(given, batches, similarity, out, settings, run, format, redo)


class _HasFields:
    def __init__(self, names: list[str]) -> None:
        self._names = names

    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        if lacking := [name for name in self._names if name not in sample]:
            raise ConfigError(
                f"the captions have no field {lacking[0]!r}; name theirs with --field"
            )
        return sample


def _with_alt_aside(sample: dict[str, Any]) -> dict[str, Any]:
    """A caption may be called `text` too."""
    return sample | {_ALT: sample["text"]}


def _text_of(value: Any) -> str:
    return mend_surrogates(value[:_LONGEST_TEXT]).strip() if isinstance(value, str) else ""
