"""Where a template puts an answer's reasoning, and how an answer goes on from a prompt with a think block in it."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from dstrainer.data.text.chat.probe import (
    ANSWER,
    ANSWERS,
    ASKS,
    CALLS,
    QUESTION,
    REASONING,
    Probe,
    with_reasoning,
)

# The variables with which templates turn thinking on.
_SWITCHES = ("enable_thinking", "thinking")
_TAG = r"(?:<[^<>\s]+>|\[[^\[\]\s]+\])"
_AROUND_REASONING = re.compile(rf"({_TAG}[^<>\[\]]*){REASONING}(\s*{_TAG}\s*)")
_EMPTY_BLOCK = re.compile(rf"({_TAG}[^<>\[\]]*)({_TAG}\s*)")
_CLOSING_THINK_TAG = re.compile(r"[<\[]/[\w:]*think\w*[>\]]", re.IGNORECASE)
# No prefill is longer, and a pattern that is tied to the end would be tried on the whole context.
_PREFILL_CHARS = 100
# A tag after one of these is talked about, and closes nothing.
_BEFORE_A_MENTION = (" ", "`", "'", '"', "(")


class InlineReasoning(NamedTuple):
    """The parts of a message's content that starts with a think block."""

    opener: str
    reasoning: str
    closer: str
    content: str


@dataclass(frozen=True)
class ThinkBlock:
    """The text before and after reasoning, with its spaces."""

    opener: str
    closer: str

    @cached_property
    def tags(self) -> tuple[str, str]:
        return self.opener.strip(), self.closer.strip()

    @cached_property
    def _empty(self) -> str:
        opening, closing = map(re.escape, self.tags)
        return rf"(?P<opens>{opening}\s*)?(?P<closes>{closing}\s*)?"

    def split(self, content: str, *, may_lack_opener: bool = False) -> InlineReasoning | None:
        """Take a think block off the start of a message's content."""
        opening, closing = self.tags
        before, found, after = content.partition(closing)
        if not found:
            return None
        if before.lstrip().startswith(opening):
            start = before.index(opening) + len(opening)
        elif may_lack_opener and opening not in before and not before.endswith(_BEFORE_A_MENTION):
            start = 0
        else:
            return None
        reasoning = before[start:].strip()
        start = len(before) - len(before[start:].lstrip())
        rest = after.lstrip("\n") if after.startswith("\n") else after.lstrip()
        closer = content[start + len(reasoning) : len(content) - len(rest)]
        return InlineReasoning(content[:start], reasoning, closer, rest)

    def prefill(self, context: str) -> str:
        """The end of a context, if it opens a think block or has an empty one."""
        match = re.search(self._empty + r"\Z", context[-_PREFILL_CHARS:])
        return match[0] if match else ""

    def is_closed(self, prefill: str) -> bool:
        return self.tags[1] in prefill

    def insert(self, block: str, turn: str) -> str:
        """Put a block with reasoning into a turn, in place of its empty one."""
        match = re.match(rf"(\s*){self._empty}", turn)
        assert match
        return match[1] + block + turn[match.end() :]

    def after_prefill(self, prefill: str, turn: str) -> str:
        """What the model has left to write of a turn, when the prompt has written `prefill`."""
        if not prefill:
            return turn
        opening, closing = self.tags
        if turn.startswith(prefill) and closing in turn:
            return turn[len(prefill) :]
        match = re.match(rf"\s*{self._empty}", turn)
        assert match
        if self.is_closed(prefill):
            return turn[match.end() :]
        if match["closes"]:
            return turn[match.start("closes") :]
        if closing not in turn:
            return self.closer.lstrip() + turn[match.end() :]
        inside = turn.lstrip().removeprefix(opening)
        return inside.lstrip() if prefill[-1].isspace() else inside


USUAL_BLOCK = ThinkBlock("<think>\n", "\n</think>\n\n")


class ReasoningFormat(NamedTuple):
    block: ThinkBlock
    # Whether the template has its own way to write reasoning, which a row's <think> blocks are then moved into.
    is_native: bool
    # The variable that turns thinking on.
    switch: str | None
    # The model thinks, but its template does not tell in which tags.
    is_unknown: bool
    # Whether the template has <think> tags. What a model wrote after such a prompt has only the closing one.
    has_usual_tags: bool

    def split(self, content: str) -> InlineReasoning | None:
        return USUAL_BLOCK.split(content, may_lack_opener=self.has_usual_tags) or self.block.split(content)


def learn_reasoning_format(probe: Probe) -> ReasoningFormat:
    switch = _find_switch(probe)
    source = probe.template.source
    block = _written_block(probe, switch) or _prefilled_block(probe, switch) or _mentioned_block(source)
    has_usual_tags = any(tag in source for tag in USUAL_BLOCK.tags)
    return ReasoningFormat(
        block or USUAL_BLOCK,
        is_native=block is not None,
        switch=switch,
        is_unknown=bool(switch and not block and not has_usual_tags),
        has_usual_tags=has_usual_tags,
    )


def _find_switch(probe: Probe) -> str | None:
    for name in _SWITCHES:
        if probe.render(ASKS, prompt=True, **{name: True}) != probe.render(ASKS, prompt=True, **{name: False}):
            return name
    return None


def _written_block(probe: Probe, switch: str | None) -> ThinkBlock | None:
    """Some templates write reasoning only beside a tool call."""
    options = {switch: True} if switch else {}
    for message in (ANSWERS, CALLS):
        text = probe.render(ASKS, with_reasoning(message, REASONING), **options)
        if match := _AROUND_REASONING.search(text.partition(QUESTION)[2]):
            return ThinkBlock(match[1], match[2])
    return None


def _mentioned_block(source: str) -> ThinkBlock | None:
    """Think tags other than the usual ones in the template's source, such as [THINK] and [/THINK]."""
    closing = _CLOSING_THINK_TAG.search(source)
    if not closing or closing[0] in USUAL_BLOCK.tags:
        return None
    return ThinkBlock(closing[0].replace("/", ""), closing[0])


def _prefilled_block(probe: Probe, switch: str | None) -> ThinkBlock | None:
    """The empty block that a prompt ends in while thinking is off."""
    if not switch:
        return None
    head = probe.render(ASKS, ANSWERS, **{switch: False}).partition(ANSWER)[0]
    prompt = probe.render(ASKS, prompt=True, **{switch: False})
    match = _EMPTY_BLOCK.fullmatch(prompt.removeprefix(head))
    return ThinkBlock(match[1], match[2]) if match else None
