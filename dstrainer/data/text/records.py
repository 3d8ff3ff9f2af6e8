"""The records that every file type and row layout is read into, and that the tokenizer takes."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

IGNORED_LABEL = -100
PASSAGE_CHARS = 32_768

# The last place where tokenizers start a new token whatever came before: a lone space or line feed between words.
_LAST_WORD_BOUNDARY = re.compile(r".*(?:\S(?= \S)|\S\n(?=\w))", re.DOTALL)


class RowError(Exception):
    """What is wrong with one row, and the remedy. Whoever catches it adds the file and line."""


@dataclass(frozen=True)
class Passage:
    """A document, or one part of a long one."""

    text: str
    first: bool
    last: bool


@dataclass(frozen=True)
class Completion:
    """A prompt without loss, and its completion with loss."""

    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    """Messages for the model's chat template. `trained_turns` are the indices of those that carry loss."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None
    trained_turns: list[int]
    # Further variables for the template, such as `enable_thinking`.
    template_options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Tokens:
    """Token ids, and for each whether it carries loss."""

    ids: np.ndarray
    trained: np.ndarray
    # In a sample of several whole rows, the positions at which the second and later ones start.
    row_starts: tuple[int, ...] = ()


Content = Passage | Completion | Chat | Tokens


class Record(NamedTuple):
    """Content to tokenize, with its file and line for error messages."""

    path: Path
    line: int
    content: Content
    # About its length in characters, which bounds the memory of a batch.
    size: int
    # The row's keys that nothing reads.
    ignored_keys: tuple[str, ...] = ()


class TokenizedRecord(NamedTuple):
    """A record's tokens. A chat may have several sequences, each of which the model must see on its own."""

    sequences: list[Tokens]
    # The type of the record's content.
    kind: type
    # False for the later and the earlier passages of a long document.
    first: bool = True
    last: bool = True


def split_document(path: Path, parts: Iterable[tuple[int, str]], max_chars: int | None = None) -> Iterator[Record]:
    """Cut one document, given as parts with their line numbers, into passages of bounded size.

    A tokenizer needs some 100 bytes for each character, so a large document cannot go to it whole.
    """
    max_chars = max_chars or PASSAGE_CHARS
    text = ""
    first = True
    # The line on which the next passage starts, or 0 before the first part.
    line = 0
    for number, part in parts:
        line = line or number
        text += part
        start = 0
        while len(text) - start > max_chars:
            boundary = _LAST_WORD_BOUNDARY.match(text, start, start + max_chars)
            end = boundary.end() if boundary else start + max_chars
            yield Record(path, line, Passage(text[start:end], first, last=False), end - start)
            start = end
            line = number
            first = False
        text = text[start:]
    if line:
        yield Record(path, line, Passage(text, first, last=True), len(text))
