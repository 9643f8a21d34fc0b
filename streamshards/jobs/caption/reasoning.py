"""Takes a thinking model's reasoning out of its reply."""

import re

_WORD = r"(?:\w+:)?(?:think(?:ing)?|thought|reasoning)"
_OPENS = re.compile(rf"<{_WORD}>|\[THINK\]|◁think▷|<\|channel\|?>|<\|begin_of_thought\|>")
_CLOSES = re.compile(
    rf"</{_WORD}>|\[/THINK\]|◁/think▷|<channel\|>|<\|channel\|>final<\|message\|>"
    r"|<\|end_of_thought\|>"
)
_AROUND_THE_ANSWER = re.compile(r"^<answer>|</answer>$|<\|(?:begin|end)_of_(?:box|solution)\|>")
_QUOTES = "\"'`“”"


def without_reasoning(reply: str) -> str:
    """Empty if the reasoning never ends. Some chat templates open it, so only its end shows."""
    reply = reply.strip()
    if end := _CLOSES.search(reply):
        before = reply[: end.start()]
        # Tags in the middle are text that the picture shows.
        is_shown = _OPENS.search(before) or before.endswith(tuple(_QUOTES))
        if _OPENS.match(reply) or not is_shown or reply[end.end() :].startswith("\n\n"):
            reply = reply[end.end() :].strip()
    return "" if _OPENS.match(reply) else _AROUND_THE_ANSWER.sub("", reply).strip()
