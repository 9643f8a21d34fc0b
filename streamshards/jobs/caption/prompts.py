"""Prompts in which alt-text stays text."""

import re
from collections.abc import Iterable
from typing import Any

PROMPT = (
    'The alt-text of this image is "{alt}". Rewrite it as one fuller sentence that keeps its names '
    "and adds what you see."
)
PLAIN_PROMPT = "Write a caption of this image in one or two sentences."
ALT_TOKENS = 128
_LONGEST_TOKEN = 64


class Prompter:
    def __init__(self, prompt: str, plain_prompt: str, processor: Any) -> None:
        self._prompt, self._plain_prompt = prompt, plain_prompt
        self._tokenizer = processor.tokenizer
        markers = sorted(set(_control_strings(processor)))
        self._starts = re.compile(f"(?={'|'.join(map(re.escape, markers)) or '$.'})(.)", re.I)
        self._lone = {ord(marker): " " for marker in markers if len(marker) == 1}

    def __call__(self, alt: str) -> str:
        # Line breaks could pass for the turns of a chat.
        alt = self._cut(self._defused(" ".join(alt.split())[: ALT_TOKENS * _LONGEST_TOKEN]))
        uses_prompt = alt or "{alt}" not in self._prompt
        return self._defused(
            self._prompt.replace("{alt}", alt) if uses_prompt else self._plain_prompt
        )

    def _defused(self, text: str) -> str:
        """`<image>` becomes `< image>`, which reads the same and controls nothing."""
        return self._starts.sub(r"\1 ", text.translate(self._lone))

    def _cut(self, alt: str) -> str:
        ids = self._tokenizer(alt, add_special_tokens=False, verbose=False)["input_ids"]
        if len(ids) <= ALT_TOKENS:
            return alt
        return str(self._tokenizer.decode(ids[:ALT_TOKENS])).rstrip("\ufffd")


def _control_strings(processor: Any) -> Iterable[str]:
    tokenizer = processor.tokenizer
    yield from map(str, tokenizer.all_special_tokens)
    # Vocabularies also add plain words and runs of spaces, which control nothing.
    yield from (token for token in tokenizer.get_added_vocab() if re.match(r"[<\[].*[>\]]", token))
    for name, value in vars(processor).items():
        if name.endswith(("_token", "_tag")) and value is not None and str(value).strip():
            yield str(value)
