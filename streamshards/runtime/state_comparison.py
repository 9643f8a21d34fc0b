"""Whether a saved state fits a loader, and in words what does not."""

from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from ..core.digests import Identity

# Fields of a source's signature that an `Identity` says more about.
_LISTINGS = ("shard list", "parts")


class Severity(Enum):
    NOTE = auto()  # the resume goes on, with a warning
    DOUBT = auto()  # a note about the data, which no longer matters once the epoch has ended
    DATA = auto()  # a refusal, unless the epoch has ended
    RECIPE = auto()


class Mismatch(NamedTuple):
    severity: Severity
    text: str


class StateComparison(NamedTuple):
    """The identities of the sources, by their label in the mixes, and the loader's `moved`."""

    saved: Mapping[str, Identity]
    now: Mapping[str, Identity]
    moved: bool

    def mismatches(self, saved: Any, now: Any, label: str = "") -> Iterator[Mismatch]:
        """Compares two signatures."""
        (saved_stages, saved), (stages, now) = _unwrapped(saved), _unwrapped(now)
        where = f"in part {label!r} of the mix, " if label else ""
        if saved_stages != stages:
            text = f"the state has {_listed(saved_stages)}, and the loader {_listed(stages)}"
            yield Mismatch(Severity.RECIPE, f"{where}the stages that set the order changed: {text}")
        elif _kind(saved) != _kind(now):
            text = f"the state is of {_kind(saved)}, and the loader reads {_kind(now)}"
            yield Mismatch(Severity.RECIPE, f"{where}the source changed: {text}")
        elif "mix" in now:
            before, after = _by_name(saved["mix"]), _by_name(now["mix"])
            for name, part in before.items():
                inner = f"{label}/{name}" if label else name
                if name in after:
                    yield from self.mismatches(part, after[name], inner)
                else:
                    text = (
                        f"the mix no longer has the part {inner!r}, so the rest of it is not read"
                    )
                    yield Mismatch(Severity.NOTE, text)
        else:
            for severity, text in self._of_source(saved, now, label):
                yield Mismatch(severity, where + text)

    def _of_source(self, saved: Any, now: Any, label: str) -> Iterator[Mismatch]:
        for name in ("shuffle", "sampler"):
            if saved.get(name) != now.get(name):
                text = f"the state was saved with {_order(saved)}, and the loader has {_order(now)}"
                yield Mismatch(Severity.RECIPE, f"the stages that set the order changed: {text}")
                return
        then, identity = self.saved.get(label), self.now[label]
        if then and identity.shards:
            yield from self._of_listing(then, identity)
        elif any(saved.get(name) != now.get(name) for name in _LISTINGS):
            yield self._of_unknown_listing()
        if saved.get("source") != now.get("source"):
            yield Mismatch(Severity.DATA, _other_source(saved["source"], now["source"]))
        elif then and not identity.shards and then.sure != identity.sure:
            yield Mismatch(Severity.DATA, "the samples changed since the state was saved")
        for part, digest in saved.get("fingerprints", {}).items():
            if now["fingerprints"].get(part) != digest:
                yield Mismatch(Severity.DATA, f"the fingerprint of {part} changed")
        if then and then.likely and identity.likely and then.likely != identity.likely:
            yield Mismatch(
                Severity.DOUBT,
                "the sizes of the shards, or their content, or a dataset's content changed since "
                "the state was saved. If samples moved, this epoch loses some and repeats others",
            )

    def _of_listing(self, then: Identity, now: Identity) -> Iterator[Mismatch]:
        if then.pairing != now.pairing:
            yield Mismatch(
                Severity.DATA, "the shard list is now read with another rule for its keys"
            )
        if then.sure == now.sure or then.resolved == now.resolved:
            return
        if then.names == now.names:
            if self.moved:
                return
            text = (
                f"its names are the same, but at another address (from {then.place} to "
                f"{now.place}). If these are the same shards, pass loader(moved=True)"
            )
        elif then.sorted_names == now.sorted_names:
            text = "it has the same names in another order"
        elif then.shards == now.shards:
            text = f"it still has {now.shards}, but other names between those"
        else:
            text = f"it had {then.shards}, and now has {now.shards}"
        yield Mismatch(Severity.DATA, f"the shard list changed since the state was saved: {text}")

    def _of_unknown_listing(self) -> Mismatch:
        text = "the shard list changed since the state was saved, in its names or its address"
        if self.moved:
            why = "The release that saved it did not record which, so moved=True is taken on trust"
            return Mismatch(Severity.DOUBT, f"{text}. {why}")
        return Mismatch(Severity.DATA, f"{text}. If only the address did, pass loader(moved=True)")


def _unwrapped(signature: Any) -> tuple[list[str], Any]:
    """The stages that keep a state, from the first on, and the signature of what they read."""
    stages: list[str] = []
    while "of" in signature or (len(signature) == 1 and "mix" not in signature):
        name = next(name for name in signature if name != "of")
        if "epoch_samples" in signature:  # which repeats the stream by itself
            signature = signature | {"of": signature["of"]["repeat"]}
        stages.insert(0, f"{name}({signature[name] if 'of' in signature else ''})")
        signature = signature.get("of", signature[name])
    return stages, signature


def _listed(stages: list[str]) -> str:
    return ".".join(stages) or "none"


def _kind(signature: Any) -> str:
    if "mix" in signature:
        parts = signature["mix"]
        return "a mix of named parts" if isinstance(parts, dict) else f"a mix of {len(parts)} parts"
    if "source" in signature:
        return "a manifest or a dataset"
    return "shards" if "shard list" in signature else "an ss.Source"


def _by_name(parts: Any) -> dict[str, Any]:
    return parts if isinstance(parts, dict) else {str(n): part for n, part in enumerate(parts)}


def _order(signature: Any) -> str:
    if "sampler" in signature:
        return f"a {signature['sampler']}"
    buffer = signature["shuffle"]
    return f"shuffle({'' if buffer is True else buffer})" if buffer else "no shuffle()"


def _other_source(saved: str, now: str) -> str:
    if all(len(each) == 16 and each.isalnum() for each in (saved, now)):
        return "the manifest's rows changed since the state was saved"
    return f"the source changed: the state is of {saved}, and the loader reads {now}"
