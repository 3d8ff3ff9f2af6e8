"""Render a plain chat once, and not twice for each answer.

Chats of the same roles get the same samples, but for their words. So the samples are worked out once with placeholders.
A chat takes them over if the template writes the whole of it exactly as it wrote the placeholders.
"""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from dstrainer.data.text.chat.messages import Turn
from dstrainer.data.text.chat.probe import Probe
from dstrainer.data.text.chat.quoting import any_of
from dstrainer.data.text.chat.sample_text import SampleText, check_size
from dstrainer.data.text.chat.template import Message
from dstrainer.data.text.records import RowError

_PLACEHOLDER = re.compile("\ufdd2([0-9]+)\ufdd3")
# The strings that a template looks for, such as "/no_think".
_TESTED = re.compile(r"""(['"])([^'"\n]+)\1\s+(?:not\s+)?in\b|\.(?:starts|ends)with\(\s*(['"])([^'"\n]+)\3""")
# Keys that say which turns carry loss. Others, such as an id, would give each chat an outline of its own.
_PLAIN_KEYS = frozenset({"role", "content", "weight", "train"})


class _Outline(NamedTuple):
    """Format strings with a field for each message's content."""

    whole: str
    samples: list[SampleText]


class Outlines:
    """`make_samples` is the slow way from messages and the indices of the trained ones to samples."""

    def __init__(self, probe: Probe, make_samples: Callable[[list[Message], list[int]], list[SampleText]]) -> None:
        self._probe = probe
        self._make_samples = make_samples
        self._outline = lru_cache(maxsize=512)(self._make_outline)
        tested = [match[2] or match[4] for match in _TESTED.finditer(probe.template.source)]
        # An identifier is a key, as in `'tool_calls' in message`.
        self._tested = re.compile(any_of(text for text in tested if not text.isidentifier()))

    def fill(self, turns: list[Turn], trained: list[int]) -> list[SampleText] | None:
        """The chat's samples, or None if it has to go the slow way."""
        if not all(map(self._is_plain, turns)):
            return None
        messages = [turn.message for turn in turns]
        shape = json.dumps([message | {"content": ""} for message in messages], default=str)
        outline = self._outline(shape, tuple(trained), "")
        if outline is None:
            return None
        contents = [message["content"] for message in messages]
        stripped = [content.strip() for content in contents]
        if contents != stripped:
            # A template must keep the spaces around a message everywhere, or nowhere.
            padded = self._outline(shape, tuple(trained), " \n ")
            if padded == outline:
                contents = stripped
            elif padded != _pad(outline, " \n ", len(contents)):
                return None
        if self._probe.render(*messages) != outline.whole.format(*contents):
            return None
        return _format(outline.samples, contents)

    def _is_plain(self, turn: Turn) -> bool:
        content = turn.message["content"]
        if turn.think_block or not turn.message.keys() <= _PLAIN_KEYS:
            return False
        return bool(content.strip()) and not self._tested.search(content)

    def _make_outline(self, shape: str, trained: tuple[int, ...], padding: str) -> _Outline | None:
        messages = json.loads(shape)
        for index, message in enumerate(messages):
            message["content"] = f"{padding}\ufdd2{index}\ufdd3{padding}"
        try:
            samples = self._make_samples(messages, list(trained))
        except RowError:
            return None
        whole = self._probe.render(*messages)
        if not whole:
            return None
        return _Outline(_as_format(whole), [list(map(_as_format, sample)) for sample in samples])


def _as_format(text: str) -> str:
    return _PLACEHOLDER.sub(r"{\1}", text.replace("{", "{{").replace("}", "}}"))


def _pad(outline: _Outline, padding: str, count: int) -> _Outline:
    contents = [f"{padding}\ufdd2{index}\ufdd3{padding}" for index in range(count)]
    samples = [list(map(_as_format, sample)) for sample in _format(outline.samples, contents)]
    return _Outline(_as_format(outline.whole.format(*contents)), samples)


def _format(outlines: list[SampleText], contents: list[str]) -> list[SampleText]:
    samples = []
    size = 0
    for outline in outlines:
        samples.append([piece.format(*contents) for piece in outline])
        size += sum(map(len, samples[-1]))
        check_size(size)
    return samples
