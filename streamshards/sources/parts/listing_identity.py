"""What a state keeps of a list of shards, to tell later how it has changed."""

import functools
import os
from collections.abc import Sequence

from ...core.identity import url_identity
from ...core.traits import Identity, digest_of
from ...core.urls import local_path, scheme_of, stem


def identity_of(urls: Sequence[str], pairing: str) -> Identity:
    real_folder = functools.cache(os.path.realpath)

    def resolved(url: str) -> str:
        if (path := local_path(url)) is None:
            return url_identity(url)
        folder, name = os.path.split(path)
        return os.path.join(real_folder(folder), name)

    names, first = list(map(stem, urls)), urls[0]
    ends = " to ".join(dict.fromkeys(map(repr, (names[0], names[-1]))))
    return Identity(
        sure=_digest(list(map(url_identity, urls))),
        resolved=_digest(list(map(resolved, urls))),
        names=_digest(names),
        sorted_names=_digest(sorted(names)),
        pairing=pairing,
        shards=f"{len(urls):,} shard{'s' * (len(urls) > 1)} ({ends})",
        # No more of a URL or a command, which may hold a secret.
        place=os.path.dirname(resolved(first)) if local_path(first) else f"{scheme_of(first)}:…",
    )


def _digest(texts: list[str]) -> str:
    return digest_of(["\n".join(texts)])
