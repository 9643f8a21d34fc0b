"""Turns a recipe into a tree of nodes."""

import itertools
from pathlib import Path

from ..core.errors import ConfigError
from ..core.members import Need
from ..core.node import Node
from ..core.operation import Operation
from ..core.transform import Transform
from ..distributed.devices import is_accelerator
from ..operators.batch import GroupNode
from ..operators.compose import ComposeNode
from ..operators.epochs import EpochNode
from ..operators.flow import Compose, Repeat, Shuffle, Take
from ..operators.mix import MixNode
from ..operators.repeat import RepeatNode
from ..operators.take import TakeNode
from ..sources.fetch import FetchItem
from ..sources.indexed import IndexedNode
from ..sources.iterable import Iterated
from ..sources.iterable_node import IteratedNode
from ..sources.manifest.files import DeferFiles, LoadFiles
from ..sources.manifest.manifests import Manifest
from ..sources.map_style import MapStyle
from ..sources.parts.reading import ShardNode
from ..sources.sampler import SampledNode
from ..sources.tar.shards import Shards
from ..transforms.cache.sample_cache import Cache, Cached
from ..transforms.cache.store import Store
from ..transforms.functions import Filter
from ..transforms.stacking import Batch, Collate
from ..transforms.text.tokenize import Tokenize
from .fused import FusedStages
from .recipe import Mix, Recipe, Source
from .stats import SourceMeter
from .worker_pool import FusedNode, WorkerPool


class Planner:
    def __init__(self, executor: WorkerPool) -> None:
        self._executor = executor
        self._numbers = itertools.count()

    def build(
        self,
        recipe: Recipe,
        epoch_samples: int | None = None,
        shuffle: Shuffle | None = None,
        later: tuple[Operation, ...] = (),
    ) -> Node:
        """A part of a mix inherits its `shuffle`, and serves the needs of its `later` stages."""
        source = recipe.source
        shuffle = next((each for each in recipe.stages if isinstance(each, Shuffle)), shuffle)
        node = self._source(source, shuffle, recipe.stages + later)
        batched, on_device = Recipe(source).has(Batch), False
        if batched and epoch_samples:
            raise ConfigError(
                "epoch_samples counts samples, so batch after the mix, not in its parts"
            )
        segment: FusedStages | None = None
        for stage in _stages_to_run(recipe):
            if not isinstance(stage, Transform):
                if segment and isinstance(stage, Batch):
                    segment.feeds_stacking = not (stage.collate or stage.cost)
                segment = None
                if batched and epoch_samples and not isinstance(stage, Compose):
                    raise ConfigError(f"with epoch_samples, put {stage.name}() before batch()")
            if isinstance(stage, Batch):
                node = EpochNode(RepeatNode(node, None), epoch_samples) if epoch_samples else node
                node = GroupNode(node, stage.size, stage.drop_last, stage.cost)
                stage, batched = Collate(stage, _unpadded_tokens(recipe)), True
            if isinstance(stage, Take):
                node = TakeNode(node, stage.n)
            elif isinstance(stage, Repeat):
                node = RepeatNode(node, stage.epochs)
            elif isinstance(stage, Compose):
                node = ComposeNode(node, stage.stage)
            elif isinstance(stage, Transform):
                if not on_device and stage.target and is_accelerator(stage.target):
                    segment, on_device = None, True
                if segment is None:
                    segment = FusedStages(batched, on_device, self._executor.devices)
                    self._executor.segments.append(segment)
                    node = FusedNode(node, segment, self._executor, self._executor.stats.stages[-1])
                # Only stages that can draw are numbered, so adding another kind changes no draw.
                number = next(self._numbers) if stage.is_random or stage.runs_user_code else -1
                segment.stages.append((stage, number, self._executor.stats.add_stage(stage.name)))
        if epoch_samples and not batched:
            node = EpochNode(RepeatNode(node, None), epoch_samples)
        return node

    def _source(
        self, source: Source, shuffle: Shuffle | None, stages: tuple[Operation, ...]
    ) -> Node:
        buffer = shuffle.buffer if shuffle else 0
        node: Node
        if isinstance(source, Mix):
            parts = [self.build(part, None, shuffle, stages) for part in source.parts]
            return MixNode(parts, source.weights, source.stop == "first")
        if isinstance(source, Shards):
            node = ShardNode(source, _needs(stages), buffer, shuffle.open_shards if shuffle else 1)
        elif isinstance(source, Iterated):
            node = IteratedNode(source, buffer)
        elif isinstance(source, Manifest):
            node = IndexedNode(source, bool(shuffle), presplit=False)
        elif source.sampler is None:
            node = IndexedNode(source, bool(shuffle), source.presplit)
        else:
            node = SampledNode(source)
        return SourceMeter(node, self._executor.stats.add_stage("read"))


def _stages_to_run(recipe: Recipe) -> list[Operation]:
    """Adds the source's own stages, and folds into each cache the stages before it."""
    source = recipe.source
    stages = [stage for stage in recipe.stages if not isinstance(stage, Shuffle)]
    if isinstance(source, MapStyle):
        stages.insert(0, FetchItem(source.dataset))
    elif isinstance(source, Manifest) and source.files:
        filters = len(list(itertools.takewhile(lambda stage: isinstance(stage, Filter), stages)))
        stages = [DeferFiles(source), *stages[:filters], LoadFiles(source.files), *stages[filters:]]
    folded: list[Operation] = []
    for stage in stages:
        if isinstance(stage, Cache):
            inner = tuple(each for each in folded if isinstance(each, Transform))
            origin = source.fingerprint() if isinstance(source, MapStyle) else ""
            settings = ascii([stage.version, origin, *(each.settings() for each in inner)])
            store = Store(Path(stage.path), stage.shards, stage.readonly)
            folded = [Cached(inner, stage.readonly, settings, store)]
        else:
            folded.append(stage)
    return folded


def _needs(stages: tuple[Operation, ...]) -> tuple[Need, ...]:
    """What the stages look for among a tar's members, and not among the fields of other stages."""
    needs: list[Need] = []
    made: set[str] = set()
    unknown_made = False
    for stage in stages:
        if not isinstance(stage, Transform):
            unknown_made |= isinstance(stage, Compose)
            continue
        for need in stage.needs():
            # A user's function may add any one field, but hardly the image or text members.
            if made.isdisjoint(need.fields) and (need.usual or not unknown_made):
                needs.append(need)
        makes = stage.makes()
        unknown_made |= makes is None
        made.update(makes or ())
    return tuple(dict.fromkeys(needs))


def _unpadded_tokens(recipe: Recipe) -> Tokenize | None:
    before = itertools.takewhile(lambda stage: not isinstance(stage, Batch), recipe.all_stages())
    found = [stage for stage in before if isinstance(stage, Tokenize) and stage.pad == "longest"]
    if len({(stage.side, stage.pad_id) for stage in found}) > 1:
        raise ConfigError('tokenize(pad="longest") stages of one batch need one side and pad_id')
    return found[0] if found else None
