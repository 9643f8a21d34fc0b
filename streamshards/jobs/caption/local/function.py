"""Captions from a model in this process, whatever goes wrong with single images or with memory."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image

from ....api.pipeline import Pipeline
from ....core.errors import SampleError, StreamShardsError, describe
from ....core.seeds import stable_hash
from ...engine.calls import is_out_of_memory, seeded
from ..function import CaptionFunction
from .captioner import Captioner

log = logging.getLogger("streamshards")


class _Query(NamedTuple):
    key: str
    image: Any  # or a list of them
    text: Any  # the alt-text, or a `Question`


class _Prepared(NamedTuple):
    """`refused` has the error for each key that the captioner could not take."""

    queries: list[_Query]
    inputs: Any
    refused: dict[str, Exception]


class LocalCaptions(CaptionFunction):
    def __init__(self, captioner: Captioner, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._captioner = captioner
        self.uses_gpu = getattr(captioner, "device", None) != "cpu"

    def load(self) -> None:
        if load := getattr(self._captioner, "load", None):
            load()

    def batched(self, samples: Pipeline, size: int) -> Pipeline:
        return samples.batch(size, collate=self.collate)

    def collate(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        requests = list(map(self.request_for, samples))
        batch = {field: [each[field] for each in requests] for field in requests[0]}
        places = list(range(len(samples)))
        names = self.columns.names
        return batch | {"prepared": {n: self._prepare(_queries(batch, n, places)) for n in names}}

    def ask(self, batch: dict[str, Any], name: str, attempt: int, places: list[int]) -> list[Any]:
        queries, seed = _queries(batch, name, places), batch["__seed__"]
        prepared = batch["prepared"].pop(name, None)
        if not prepared or len(prepared.queries) + len(prepared.refused) != len(queries):
            prepared = self._prepare(queries)
        if attempt or name != self.columns.names[0]:
            seed = stable_hash(seed, name, attempt)
        answers = self._generate(prepared, seed, attempt > 0, is_first=True) | prepared.refused
        return [answers[query.key] for query in queries]

    def _inputs(self, queries: Sequence[_Query]) -> Any:
        return self._captioner.prepare([q.image for q in queries], [q.text for q in queries])

    def _plain(self, like: _Query) -> _Query:
        """If this fails too, the captioner is at fault and not the sample."""
        text, name = "a picture", self.columns.names[0]
        question = self.prompts.question(name, text, None, "") if self.prompts else text
        image = Image.new("RGB", (256, 256))
        return _Query("", [image] if isinstance(like.image, list) else image, question)

    def _prepare(self, queries: list[_Query]) -> _Prepared:
        try:
            return _Prepared(queries, self._inputs(queries), {})
        except MemoryError:
            raise
        except Exception:
            self._inputs([self._plain(queries[0])])
        refused: dict[str, Exception] = {}
        for query in queries:
            try:
                self._inputs([query])
            except Exception as error:
                refused[query.key] = SampleError("", query.key, "prepare", describe(error), "")
        good = [query for query in queries if query.key not in refused]
        return _Prepared(good, self._inputs(good) if good else None, refused)

    def _generate(
        self, batch: _Prepared, seed: int, again: bool, is_first: bool = False
    ) -> dict[str, Any]:
        """The draws depend on `seed` and the keys alone, and not on what ran before."""
        keys, generate = [query.key for query in batch.queries], self._captioner.generate
        if not keys:
            return {}
        try:
            with seeded(stable_hash(seed, *keys)):
                draw = getattr(self._captioner, "draw_again", generate) if again else generate
                captions = draw(batch.inputs)
        except StreamShardsError:
            raise
        except Exception as error:
            lacks_memory = is_out_of_memory(error)
            reason = "it runs out of memory even alone" if lacks_memory else describe(error)
        else:
            return dict(zip(keys, _checked(captions, len(keys))))
        # Outside the handler, whose traceback holds the memory of the failed call.
        torch.cuda.empty_cache()
        if len(keys) == 1:
            self._check_that_it_works(batch.queries[0])
            if is_first:  # in a larger batch, it would have had another try among the halves
                return self._generate(
                    batch._replace(inputs=self._inputs(batch.queries)), seed, again
                )
            return {keys[0]: SampleError("", keys[0], "model", reason, "")}
        if lacks_memory:
            log.warning(
                "out of memory on %d images; trying halves. Lower the batch size", len(keys)
            )
        results: dict[str, Any] = {}
        for half in (batch.queries[: len(keys) // 2], batch.queries[len(keys) // 2 :]):
            results |= self._generate(_Prepared(half, self._inputs(half), {}), seed, again)
        return results

    def _check_that_it_works(self, query: _Query) -> None:
        try:
            with seeded(0):
                self._captioner.generate(self._inputs([self._plain(query)]))
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise StreamShardsError(
                f"the model runs out of memory on the single image {query.key!r}, and on a small "
                "plain one too; use a smaller model or dtype, or fewer new tokens"
            ) from error


def _queries(batch: dict[str, Any], name: str, places: list[int]) -> list[_Query]:
    return [
        _Query(batch["__key__"][n], batch["image"][n], batch["questions"][n][name]) for n in places
    ]


def _checked(captions: Any, count: int) -> Sequence[str]:
    is_list = hasattr(captions, "__len__") and not isinstance(captions, str)
    if not is_list or len(captions) != count or not all(isinstance(c, str) for c in captions):
        raise StreamShardsError(
            f"the captioner must return {count} strings, not {repr(captions)[:200]}"
        )
    return list(captions)
