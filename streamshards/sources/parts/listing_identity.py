"""What a state keeps of a list of shards, to tell later how it has changed."""

import functools
import os
from collections.abc import Sequence

from ...core.digests import Identity, digest_of
from ...core.url_identity import url_identity
from ...core.urls import local_path, scheme_of, stem


def identity_of(urls: Sequence[str], pairing: str) -> Identity:
    @functools.cache
    def real_folder(folder: str) -> str:
        return os.path.join(os.path.realpath(folder), "")

    def resolved(url: str, identity: str) -> str:
        if (path := local_path(url)) is None:
            return identity
        folder, slash, name = path.rpartition("/")
        return real_folder(folder + slash) + name

    identities = list(map(url_identity, urls))
    places = list(map(resolved, urls, identities))
    names, first = list(map(stem, urls)), urls[0]
    ends = " to ".join(dict.fromkeys(map(repr, (names[0], names[-1]))))
    return Identity(
        sure=_digest(identities),
        resolved=_digest(places),
        names=_digest(names),
        sorted_names=_digest(sorted(names)),
        pairing=pairing,
        shards=f"{len(urls):,} shard{'s' * (len(urls) > 1)} ({ends})",
        # No more of a URL or a command, which may hold a secret.
        place=os.path.dirname(places[0]) if local_path(first) else f"{scheme_of(first)}:…",
    )


def _digest(texts: list[str]) -> str:
    return digest_of(["\n".join(texts)])
