"""One interface to all kinds of tokenizer. Each is a private copy of the caller's."""

import copy
import hashlib
import os
import threading
from typing import Any, Protocol

from ...core.errors import ConfigError, describe


class Encoder(Protocol):
    name: str
    pad_id: int | None

    def encode(self, texts: list[str]) -> list[list[int]]: ...

    def digest(self) -> str: ...


def encoder_for(tokenizer: Any, length: int, special: bool) -> Encoder:
    if isinstance(tokenizer, str) and tokenizer == "bytes":
        if special:
            raise ConfigError('the "bytes" tokenizer has no special tokens')
        return _Bytes(length)
    if isinstance(tokenizer, str | os.PathLike):
        from transformers import AutoTokenizer  # takes seconds to import

        try:
            tokenizer = AutoTokenizer.from_pretrained(tokenizer)
        except Exception as error:
            raise ConfigError(
                f"cannot load the tokenizer {tokenizer!r}: {describe(error)}"
            ) from error
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if hasattr(backend, "encode_batch_fast"):
        added = backend.num_special_tokens_to_add(False)
        kind: Any = _Rust
    elif hasattr(tokenizer, "num_special_tokens_to_add"):
        added, kind = tokenizer.num_special_tokens_to_add(), _Python
    else:
        raise ConfigError(
            f'tokenizer must be a name, "bytes" or a Hugging Face tokenizer, not '
            f"{type(tokenizer).__name__}; call any other kind from map()"
        )
    if special and length <= added:
        raise ConfigError(f"length={length} leaves no room beside {added} special tokens")
    encoder: Encoder = kind(tokenizer, length, special)
    return encoder


class _Bytes:
    name = "bytes"
    pad_id: int | None = 0

    def __init__(self, length: int) -> None:
        self._length = length

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [list(text.encode()[: self._length]) for text in texts]

    def digest(self) -> str:
        return self.name


class _HuggingFace:
    def __init__(self, tokenizer: Any, length: int, special: bool) -> None:
        self.name: str = getattr(tokenizer, "name_or_path", "") or type(tokenizer).__name__
        ids = (getattr(tokenizer, name, None) for name in ("pad_token_id", "eos_token_id"))
        self.pad_id: int | None = next((each for each in ids if each is not None), None)
        self._length, self._special = length, special


class _Rust(_HuggingFace):
    def __init__(self, tokenizer: Any, length: int, special: bool) -> None:
        super().__init__(tokenizer, length, special)
        backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        if backend is tokenizer and backend.padding:
            self.pad_id = backend.padding["pad_id"]
        self._split = bool(
            getattr(tokenizer, "split_special_tokens", backend.encode_special_tokens)
        )
        self._backend = copy.deepcopy(backend)
        self._backend.no_padding()
        self._backend.enable_truncation(length, direction="right")
        self._backend.encode_special_tokens = self._split

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._backend.encode_special_tokens = self._split  # a pickle leaves this out

    def encode(self, texts: list[str]) -> list[list[int]]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=self._special)
        return [encoding.ids for encoding in encodings]

    def digest(self) -> str:
        return hashlib.sha256(f"{self._split}{self._backend.to_str()}".encode()).hexdigest()


class _Python(_HuggingFace):
    _lock = threading.Lock()

    def __init__(self, tokenizer: Any, length: int, special: bool) -> None:
        super().__init__(tokenizer, length, special)
        self._tokenizer = copy.deepcopy(tokenizer)
        self._tokenizer.truncation_side = "right"

    def encode(self, texts: list[str]) -> list[list[int]]:
        with self._lock:
            encoded = self._tokenizer(
                texts, add_special_tokens=self._special, truncation=True, max_length=self._length
            )
        return list(encoded["input_ids"])

    def digest(self) -> str:
        return hashlib.sha256(
            ascii(sorted(self._tokenizer.get_vocab().items())).encode()
        ).hexdigest()
