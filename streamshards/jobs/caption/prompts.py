"""What the model is asked about each image."""

import json
import logging
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ...core.errors import ConfigError, check_int
from ...core.masking import printable
from ...io.text import mend_surrogates

log = logging.getLogger("streamshards")
PROMPT = (
    'The alt-text of this image is "{alt}". Rewrite it as one fuller sentence that keeps its names '
    "and adds what you see."
)
# The default model is too small to keep names when it is asked to, so its reply is begun for it.
PROMPT_TO_BEGIN, BEGIN = "Describe this image in one sentence.", "{alt}. The image shows"
PLAIN_PROMPT = "Write a caption of this image in one or two sentences."
ALT_TOKENS = 128
# How the built-in texts speak of what is not one image.
_WORDING = {
    "video": {"this image": "this video", "The image shows": "The video shows"},
    "images": {"this image": "these images", "The image shows": "The images show"},
}
_SECOND_STOP = re.compile(r"(?<=[.!?。])\.(?= |$)")  # after an alt-text that has its own
_PLACEHOLDER = re.compile(r"\{(alt|json\.[^{}]+)\}")
_LIKE_A_PLACEHOLDER = re.compile(
    r"\{\{alt\}\}|\{ *[A-Za-z_][\w.\[\]' -]*\}|\{json\.?\}|\{alt\b(?!.*\})"
)


class Question(NamedTuple):
    """Before it is filled in. `values` has the text for each placeholder."""

    prompt: str
    system: str | None
    begin: str
    values: dict[str, str]

    def filled(self, as_text: Callable[[str], str]) -> tuple[str, str | None, str]:
        """The prompt, the system prompt and the reply's beginning. No value is filled in twice."""
        values = {name: as_text(value) for name, value in self.values.items()}

        def value_of(match: re.Match[str]) -> str:
            # With a bracket of the prompt's, a plain word could make a control token.
            gap = " " if match.string[: match.start()].endswith(("<", "<|")) else ""
            return gap + values[match[1]]

        texts = self.prompt, self.system or "", self.begin
        prompt, system, begin = (_PLACEHOLDER.sub(value_of, text) for text in texts)
        return prompt, system or None, _SECOND_STOP.sub("", begin)


class Prompts:
    """`ask` has the prompt for each caption's name. `drops_junk` asks for cleaned alt-text."""

    def __init__(
        self,
        ask: Mapping[str, str],
        plain_prompt: str | None = None,
        system: str | None = None,
        begin: str = "",
        alt_tokens: int = ALT_TOKENS,
        drops_junk: bool = False,
    ) -> None:
        self.drops_junk = drops_junk
        self.ask, self.system, self.begin = dict(ask), system, begin
        self.plain_prompt = PLAIN_PROMPT if plain_prompt is None else plain_prompt
        self.alt_tokens = check_int("alt_tokens", alt_tokens)
        texts = [*self.ask.values(), self.plain_prompt, system or "", begin]
        if not all(isinstance(text, str) for text in texts):
            raise ConfigError("a prompt must be text")
        self._texts = texts
        self._names = {name for text in texts for name in _PLACEHOLDER.findall(text)}
        self.uses_alt = "alt" in self._names
        self.uses_json = bool(self._names - {"alt"})
        self._told = {"plain"} if plain_prompt is not None else set[str]()

    def warn_of_mistakes(self) -> None:
        for odd in dict.fromkeys(m for t in self._texts for m in _LIKE_A_PLACEHOLDER.findall(t)):
            if not _PLACEHOLDER.fullmatch(odd):
                log.warning(
                    "the prompt has %s, which looks mistyped. Only {alt} and {json.KEY} are "
                    "filled in",
                    printable(odd),
                )

    def question(
        self,
        name: str,
        alt: str,
        record: Mapping[str, Any] | None,
        key: str,
        subject: str | None = None,
    ) -> Question:
        prompt, has_alt = self.ask[name], bool(alt.strip())
        if not has_alt and ("{alt}" in prompt or prompt == PROMPT_TO_BEGIN):
            prompt = self.plain_prompt
            self._tell(
                "plain",
                f"{key!r} has no alt-text{' of use' * self.drops_junk}, so it and others like it "
                f"get the built-in prompt {_worded(prompt, subject)!r}. --plain-prompt sets "
                "your own",
            )
        values = {
            each: "" if record is None else self._value(each, record, key)
            for each in self._names - {"alt"}
        }
        begin = self.begin if has_alt or "{alt}" not in self.begin else ""
        if subject:
            prompt, begin = _worded(prompt, subject), _worded(begin, subject)
        return Question(prompt, self.system, begin, values | {"alt": alt})

    def _value(self, placeholder: str, record: Mapping[str, Any], key: str) -> str:
        path = placeholder.removeprefix("json.")
        value: Any = record
        for step in [path] if path in record else path.split("."):
            if not isinstance(value, Mapping) or step not in value:
                keys = ", ".join(repr(each) for each in list(record)[:30]) or "none"
                told = f"the JSON of {key!r} has no {path!r}, so {{{placeholder}}} is left empty"
                self._tell(placeholder, f"{told} there. Its keys: {keys}")
                return ""
            value = value[step]
        if value is None or isinstance(value, str):
            return mend_surrogates(value or "")
        return mend_surrogates(json.dumps(value, ensure_ascii=False, default=str))

    def _tell(self, topic: str, text: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            log.warning("%s", printable(text))


def _worded(text: str, subject: str | None) -> str:
    """A user's own text stays as it is."""
    if subject and text in (PROMPT, PROMPT_TO_BEGIN, BEGIN, PLAIN_PROMPT):
        for old, new in _WORDING[subject].items():
            text = text.replace(old, new)
    return text
