"""Makes a sample's text safe in a prompt: one line, not too long, and no control token."""

import re
from typing import Any

from ...transforms.text.control_strings import ControlStrings

_LONGEST_TOKEN = 64
_BYTES_A_TOKEN = 4
# Control tokens look like <image>, <|im_end|>, <__media__>, [INST], [/INST] or [img-1].
_MAY_CONTROL = re.compile(r"<(?![\s\d])|<(?=0x)|\[(?=/?[A-Z_]{3,}|[gs]MASK|img-|[|@]|$)")


class ForTokenizer:
    """For a model whose tokenizer is at hand."""

    def __init__(self, processor: Any, most_tokens: int) -> None:
        self._tokenizer, self._most = processor.tokenizer, most_tokens
        self.defused = ControlStrings(processor).spaced_out

    def __call__(self, text: str) -> str:
        text = self.defused(_one_line(text)[: self._most * _LONGEST_TOKEN])
        ids = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if len(ids) <= self._most:
            return text
        return str(self._tokenizer.decode(ids[: self._most])).rstrip("\ufffd")


def for_any_model(text: str, most_tokens: int) -> str:
    """A server's tokenizer is not known, so this goes by bytes and by the shape of tokens."""
    data, most = _one_line(text).encode(), most_tokens * _BYTES_A_TOKEN
    if len(data) > most:
        space = data.rfind(b" ", most // 2, most + 1)
        data = data[: most if space < 0 else space]
    return _MAY_CONTROL.sub(r"\g<0> ", data.decode(errors="ignore"))


def _one_line(text: str) -> str:
    """Line breaks could pass for the turns of a chat."""
    return " ".join(text.split())
