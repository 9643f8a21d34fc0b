"""The strings that steer a model, such as `<image>`, and how to keep them out of users' text."""

import re
from collections.abc import Iterable
from typing import Any


class ControlStrings:
    """Those of a processor or a tokenizer of transformers. `pattern` matches any of them."""

    def __init__(self, processor: Any) -> None:
        markers = sorted(set(_markers_of(processor)), reverse=True)
        self.pattern = "|".join(map(re.escape, markers)) or "$."
        self.longest = max(map(len, markers), default=0)
        self._starts = re.compile(f"(?={self.pattern})(.)", re.I)
        self._lone = {ord(marker): " " for marker in markers if len(marker) == 1}

    def spaced_out(self, text: str, before: str = "") -> str:
        """`<image>` becomes `< image>`, which reads the same and controls nothing.

        The text may stand `before` another, in which a control string could end.
        """
        if not (before := before[: self.longest]):
            return self._starts.sub(r"\1 ", text.translate(self._lone))
        return self.spaced_out(text + before).removesuffix(self.spaced_out(before))


def _markers_of(processor: Any) -> Iterable[str]:
    tokenizer = getattr(processor, "tokenizer", processor)
    yield from map(str, tokenizer.all_special_tokens)
    # Vocabularies also add plain words and runs of spaces, which control nothing.
    yield from (token for token in tokenizer.get_added_vocab() if re.match(r"[<\[].*[>\]]", token))
    for name, value in vars(processor).items() if processor is not tokenizer else ():
        if name.endswith(("_token", "_tag")) and value is not None and str(value).strip():
            yield str(value)
