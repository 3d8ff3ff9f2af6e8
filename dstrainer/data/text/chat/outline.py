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
# Other keys, such as an id, would give each chat an outline of its own.
_PLAIN_KEYS = frozenset({"role", "content", "weight"})
# Longer chats seldom share a shape, and their outlines would fill the memory.
_MAX_MESSAGES = 200


class _Outline(NamedTuple):
    """Format strings with a field for each message's content."""

    whole: str
    samples: list[SampleText]


class Outlines:
    """`make_samples` is the slow way from messages and the indices of the trained ones to samples."""

    def __init__(self, probe: Probe, make_samples: Callable[[list[Message], list[int]], list[SampleText]]) -> None:
        self._probe = probe
        self._make_samples = make_samples
        self._outline = lru_cache(maxsize=256)(self._make_outline)
        self._treatment = lru_cache(maxsize=1024)(self._find_treatment)
        tested = [match[2] or match[4] for match in _TESTED.finditer(probe.template.source)]
        # An identifier is a key, as in `'tool_calls' in message`.
        self._tested = re.compile(any_of(text for text in tested if not text.isidentifier()))

    def fill(self, turns: list[Turn], trained: list[int]) -> list[SampleText] | None:
        """The chat's samples, or None if it has to go the slow way."""
        if len(turns) > _MAX_MESSAGES or not all(map(self._is_plain, turns)):
            return None
        messages = [turn.message for turn in turns]
        shape = json.dumps([message | {"content": ""} for message in messages], default=str)
        outline = self._outline(shape, tuple(trained))
        if outline is None:
            return None
        contents = [message["content"] for message in messages]
        # A template must keep the spaces around a message everywhere, or nowhere.
        treatments = {self._treatment(shape, tuple(trained), space) for space in _outer_spaces(contents)}
        if treatments == {"strips"}:
            contents = [content.strip() for content in contents]
        elif treatments - {"keeps"}:
            return None
        if self._probe.render(*messages) != outline.whole.format(*contents):
            return None
        return _format(outline.samples, contents)

    def _is_plain(self, turn: Turn) -> bool:
        content = turn.message["content"]
        if turn.think_block or not turn.message.keys() <= _PLAIN_KEYS:
            return False
        return bool(content.strip()) and not self._tested.search(content)

    def _find_treatment(self, shape: str, trained: tuple[int, ...], space: str) -> str:
        """What the template does with this space at the ends of messages: "keeps", "strips" or "varies"."""
        outline = self._outline(shape, trained)
        padded = self._make_outline(shape, trained, space)
        if padded == outline:
            return "strips"
        if outline and padded == _pad(outline, space, len(json.loads(shape))):
            return "keeps"
        return "varies"

    def _make_outline(self, shape: str, trained: tuple[int, ...], padding: str = "") -> _Outline | None:
        messages = json.loads(shape)
        for index, message in enumerate(messages):
            message["content"] = _placeholder(index, padding)
        try:
            samples = self._make_samples(messages, list(trained))
        except RowError:
            return None
        whole = self._probe.render(*messages)
        if not whole:
            return None
        return _Outline(_as_format(whole), [list(map(_as_format, sample)) for sample in samples])


def _placeholder(index: int, padding: str) -> str:
    return f"{padding}\ufdd2{index}\ufdd3{padding}"


def _outer_spaces(contents: list[str]) -> set[str]:
    spaces: set[str] = set()
    for content in contents:
        spaces.update(content[: len(content) - len(content.lstrip())], content[len(content.rstrip()) :])
    return spaces


def _as_format(text: str) -> str:
    return _PLACEHOLDER.sub(r"{\1}", text.replace("{", "{{").replace("}", "}}"))


def _pad(outline: _Outline, padding: str, count: int) -> _Outline:
    contents = [_placeholder(index, padding) for index in range(count)]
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
